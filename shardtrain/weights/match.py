"""Which saved tensor is which of a model's, and what is left over on either side."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from shardtrain.config.problems import counted
from shardtrain.distributed.world import Group
from shardtrain.weights.lazy import LazyTensor

_NAMED = 8  # tensors in a message

# A tensor's names, several if it is tied, and its shape if that is fixed.
Wanted = tuple[list[str], torch.Size | None]


@dataclass(frozen=True)
class Match:
    found: dict[str, LazyTensor]
    missing: list[str]
    extra: list[str]
    misfits: list[str]  # in words


def parameters_of(model: nn.Module) -> list[Wanted]:
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return [(tied, parameter.shape) for parameter, tied in names.items()]


def match(
    wanted: Iterable[Wanted],
    tensors: Mapping[str, LazyTensor],
    skipped: Collection[str] = (),
    ranks: Group | None = None,
) -> Match:
    """`ranks`, which all call this, share the reading of tied tensors that are stored twice."""
    found: dict[str, LazyTensor] = {}
    missing, misfits, known = [], [], set(skipped)
    for names, shape in wanted:
        known.update(names)
        if any(name in skipped for name in names):
            continue
        if not (present := [name for name in names if name in tensors]):
            missing.append(names[0])
        elif shape is not None and (saved := tensors[present[0]].shape) != shape:
            misfits.append(f"{present[0]} is {list(saved)} there, and {list(shape)} in the model")
        elif apart := [x for x in present[1:] if tensors[x].differs_from(tensors[present[0]], ranks)]:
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
