"""A deep model's middle layers are alike, so a pass that only counts bytes need not run them all."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from shardtrain.transforms import Transform, replace_forward

FEWEST_ALIKE = 8
RUN_AT_THE_ENDS = 2  # the peak is at one or the other, and the model may keep the first block's input


class Meter(Protocol):
    live: int
    flops: int

    def note_gradient(self, parameter: nn.Parameter) -> None: ...


@dataclass(frozen=True)
class _Like:
    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "_Like":
        return cls(tensor.shape, tensor.dtype, tensor.requires_grad)

    def new(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype)


@dataclass
class _Call:
    """What a block's call has left behind, by the time of the next block's."""

    outputs: Any
    live: int
    flops: int


@contextmanager
def replaying_repeats(blocks: Sequence[nn.Module], meter: Meter) -> Iterator[None]:
    """Inside, a block that is called as an earlier one was only takes as much memory as that one did."""
    counts, replayer = Counter(map(_kind, blocks)), _Replayer(meter)
    with ExitStack() as stack:
        for block in blocks[RUN_AT_THE_ENDS:-RUN_AT_THE_ENDS]:
            forward = partial(replayer.call, block, block.forward, counts[_kind(block)] >= FEWEST_ALIKE)
            replace_forward(block, Transform.REPLAY, forward, until=stack)
        yield


class _Replayer:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._known: dict[Hashable, _Call] = {}
        self._last: tuple[Hashable, _Call] | None = None  # with the meter's readings at its start

    def call(
        self, block: nn.Module, forward: Callable[..., Any], is_common: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        meter, inputs = self._meter, [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if self._last:
            key, last = self._last
            self._known[key] = _Call(last.outputs, meter.live - last.live, meter.flops - last.flops)
        key, self._last = (_kind(block), *map(_Like.of, inputs)), None
        if known := self._known.get(key):
            meter.flops += known.flops
            likes = [leaf for leaf in tree_leaves(known.outputs) if isinstance(leaf, _Like)]
            outputs = iter(_StandIn.apply(block, meter, max(0, known.live), likes, *inputs))
            return tree_map_only(_Like, lambda _: next(outputs), known.outputs)
        live, flops, result = meter.live, meter.flops, forward(*args, **kwargs)
        outputs = tree_map_only(Tensor, _Like.of, result)
        if is_common and inputs and _Like.of(inputs[0]) in tree_leaves(outputs):
            self._last = key, _Call(outputs, live, flops)
        return result


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, block: nn.Module, meter: Meter, kept: int, outputs: list[_Like], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.block, ctx.meter, ctx.inputs = block, meter, [*map(_Like.of, inputs)]
        ctx.save_for_backward(torch.empty(kept, dtype=torch.uint8))
        return tuple(like.new() for like in outputs)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        for parameter in ctx.block.parameters():
            if parameter.requires_grad:
                ctx.meter.note_gradient(parameter)
        return None, None, None, None, *(like.new() if like.requires_grad else None for like in ctx.inputs)


def _kind(block: nn.Module) -> Hashable:
    return type(block), *map(_Like.of, block.parameters())
