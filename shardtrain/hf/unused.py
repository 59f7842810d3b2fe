"""What becomes of the tensors in a pretrained model's files that the trained model does not hold."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from shardtrain.hf.conversion import ONCE_SAVED, names_in
from shardtrain.hf.internals import never_loaded
from shardtrain.weights.lazy import LazyTensor


@dataclass(frozen=True)
class Unused:
    """By their keys in the files."""

    carried: list[str] = field(default_factory=list)  # to the export, as they are
    replaced: list[str] = field(
        default_factory=list
    )  # another task's head, or layers that the recipe removes
    other_head: list[str] = field(default_factory=list)  # those of them that no loader expects
    unapplied: list[str] = field(default_factory=list)  # part of what a layer computes, such as its scales


def sort_unused(
    tensors: Mapping[str, LazyTensor],
    left: list[str],
    as_stored: Any,
    towers: tuple[str, ...],
    is_its_class: bool,
) -> Unused:
    """`as_stored` is the model with the files' own config. `is_its_class`: that config names its class."""
    unused, known = Unused(), as_stored.state_dict()
    layers = {path for path, layer in as_stored.named_modules() if isinstance(layer, nn.Linear)}
    left = [key for key in left if not any(re.search(pattern, key) for pattern in ONCE_SAVED)]
    is_quantized = any(x.dtype.is_floating_point and x.dtype.itemsize == 1 for x in tensors.values())
    for key, name in names_in(as_stored, left).items():
        is_expected = name in known or any(re.search(pattern, name) for pattern in never_loaded(as_stored))
        if not is_expected and (is_quantized or name.rpartition(".")[0] in layers):
            unused.unapplied.append(key)
        elif name.startswith(towers) or (is_its_class and name not in known):
            unused.carried.append(key)
        else:
            unused.replaced.append(key)
            if (
                not is_expected
                and not name.startswith(f"{as_stored.base_model_prefix}.")
                and "pooler" not in name
            ):
                unused.other_head.append(key)
    return unused
