"""Running an initialisation on tensors without storage, to learn what it would write."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from shardtrain.transforms import patched
from shardtrain.weights.seeded import Write

aten = torch.ops.aten
_RANDOM = {aten.normal_, aten.uniform_}
_CONSTANT = {aten.fill_, aten.zero_}
_ADJUSTING = {aten.mul_, aten.div_, aten.add_, aten.sub_, aten.clamp_, aten.erfinv_, aten.log_, aten.neg_}


@dataclass
class Recording:
    writes: list[Write] = field(default_factory=list)
    elementwise: bool = True  # False once something was done that `writes` cannot express


class StandIn(Tensor):
    """A tensor, or a view of one, that notes what is done to it.

    It claims to be on the CPU, because some of torch's initialisers skip a meta tensor.
    """

    layout_of: Tensor
    recording: Recording

    def __new__(cls, meta: Tensor, recording: Recording) -> "StandIn":
        self = Tensor._make_wrapper_subclass(
            cls,
            meta.shape,
            meta.stride(),
            meta.storage_offset(),
            dtype=meta.dtype,
            device=torch.device("cpu"),
        )
        self.layout_of, self.recording = meta, recording
        return self

    def note(self, apply: Callable[[Tensor, torch.Generator], object], overwrites: bool = True) -> "StandIn":
        start = int(self.storage_offset())
        self.recording.writes.append(Write(start, start + self.numel(), apply, overwrites))
        self.recording.elementwise &= self.is_contiguous()
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        target, rest, options = args[0], args[1:], kwargs or {}
        others = tree_leaves((rest, options))
        if isinstance(target, cls) and not any(isinstance(x, Tensor | torch.Generator) for x in others):
            kind = op.overloadpacket
            if op.is_view:
                views = op(target.layout_of, *rest, **options)
                return tree_map_only(Tensor, lambda view: cls(view, target.recording), views)
            if kind in _RANDOM:
                return target.note(lambda part, generator: op(part, *rest, **options, generator=generator))
            if kind in _CONSTANT or kind in _ADJUSTING:
                return target.note(lambda part, _: op(part, *rest, **options), overwrites=kind in _CONSTANT)
        for tensor in tree_leaves((args, options)):
            if isinstance(tensor, cls):
                tensor.recording.elementwise = False
        if isinstance(target, cls) and op._schema.is_mutable:
            return target
        args, options = tree_map_only(cls, lambda tensor: tensor.layout_of, (args, options))
        return op(*args, **options)


def stand_in(shape: torch.Size) -> StandIn:
    return StandIn(torch.empty(shape, device="meta"), Recording())


def writes_of(initialise: Callable[[Tensor], object], shape: torch.Size) -> list[Write]:
    """For an initialiser that is known to be elementwise."""
    initialise(tensor := stand_in(shape))
    assert tensor.recording.elementwise
    return tensor.recording.writes


@contextmanager
def recording_truncated_normals() -> Iterator[None]:
    """torch draws these by rejection. That reads the tensor, and yet treats every element alike."""
    draw = nn.init._no_grad_trunc_normal_

    def note(tensor: Tensor, *bounds: Any, generator: torch.Generator | None = None) -> Tensor:
        if isinstance(tensor, StandIn) and generator is None:
            return tensor.note(lambda part, own: draw(part, *bounds, generator=own))  # type: ignore[misc]
        return draw(tensor, *bounds, generator=generator)  # type: ignore[misc]

    with patched(nn.init, "_no_grad_trunc_normal_", note):
        yield
