"""Which saved tensor is which of a model's, and what is left over on either side."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from shardtrain.config.problems import counted
from shardtrain.errors import UserError
from shardtrain.hf.conversion import locate
from shardtrain.weights.lazy import Stored

_ONCE_SAVED = (r"\.(inv_freq|position_ids|masked_bias)$", r"\.(attn|attention)\.bias$")
_NAMED = 8  # tensors in a message
_COMPARED = 2**16  # elements


@dataclass(frozen=True)
class Match:
    found: dict[str, Stored]
    missing: list[str]
    extra: list[str]
    misfits: list[str]  # in words


class _NotingUse(dict[str, Stored]):
    def __init__(self, tensors: Mapping[str, Stored]) -> None:
        super().__init__(tensors)
        self.used: set[str] = set()

    def __getitem__(self, key: str) -> Stored:
        self.used.add(key)
        return super().__getitem__(key)


def renamed_for(model: Any, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """As `from_pretrained` would convert them for a transformers model. The others keep their names."""
    noting = _NotingUse(tensors)
    try:
        located = locate(model, noting)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"Cannot convert the saved tensors for a {type(model).__name__}: {error}") from error
    # Older files hold masks and frequencies that the model now computes.
    patterns = [*(model._keys_to_ignore_on_load_unexpected or ()), *_ONCE_SAVED]
    left = (name for name in tensors if name not in noting.used)
    return {name: tensors[name] for name in left if not any(re.search(p, name) for p in patterns)} | located


def match(
    wanted: Iterable[tuple[list[str], torch.Size | None]],
    tensors: Mapping[str, Stored],
    skipped: Collection[str],
) -> Match:
    """`wanted` has each tensor's names, several if it is tied, and its shape if that is fixed."""
    found: dict[str, Stored] = {}
    missing, misfits, known = [], [], set(skipped)
    for names, shape in wanted:
        is_skipped = any(name in skipped for name in names)
        known.update(names)
        if is_skipped:
            continue
        if not (present := [name for name in names if name in tensors]):
            missing.append(names[0])
        elif shape is not None and (saved := tensors[present[0]].shape) != shape:
            misfits.append(f"{present[0]} is {list(saved)} there, and {list(shape)} in the model")
        elif apart := [name for name in present[1:] if _differ(tensors[name], tensors[present[0]])]:
            misfits.append(f"{apart[0]} differs from {present[0]} there, and the model ties them")
        else:
            found |= dict.fromkeys(names, tensors[present[0]])
    return Match(found, missing, [name for name in tensors if name not in known], misfits)


def in_words(missing: list[str], extra: list[str], misfits: list[str]) -> str:
    """An indented line for each kind of difference."""
    lines = misfits[:_NAMED]
    if len(misfits) > _NAMED:
        lines.append(f"and {counted(len(misfits) - _NAMED, 'more shape')}")
    for label, names in (("missing", missing), ("extra", extra)):
        if names:
            more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
            lines.append(f"{label}: {', '.join(names[:_NAMED])}{more}")
    return "".join(f"\n  {line}" for line in lines)


def _differ(one: Stored, other: Stored) -> bool:
    """By their first elements, since every rank asks, and tensors that were trained apart differ all over."""
    length = min(one.shape.numel(), _COMPARED)
    return one.shape != other.shape or not torch.equal(one.read(0, length), other.read(0, length))
