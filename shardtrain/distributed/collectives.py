"""Collectives that autograd goes through. The ranks of a group compute one and the same loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shardtrain.distributed.shard import balanced_sizes
from shardtrain.distributed.world import Group


@dataclass(frozen=True)
class Parts:
    """One dimension of a tensor, of which each rank of a group has a consecutive part."""

    group: Group
    dim: int
    sizes: tuple[int, ...]

    @staticmethod
    def of(length: int, group: Group, dim: int) -> "Parts":
        return Parts(group, dim, balanced_sizes(length, group.size))

    @property
    def start(self) -> int:
        return sum(self.sizes[: self.group.index])

    @property
    def length(self) -> int:
        return self.sizes[self.group.index]

    def own(self, whole: Tensor) -> Tensor:
        """This rank's part of a tensor that all have."""
        return _own(whole, self)

    def whole(self, part: Tensor) -> Tensor:
        return _whole(part, self)


def differentiable(there: Callable[..., Tensor], back: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`there`, whose gradient goes through `back`. Both take a tensor, and the same other arguments."""

    class Collective(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, tensor: Tensor, others: tuple[Any, ...]) -> Tensor:
            ctx.others = others
            return there(tensor, *others)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
            return back(grads[0], *ctx.others), None

    return lambda tensor, *others: Collective.apply(tensor, others)


def _unchanged(tensor: Tensor, _group: Group) -> Tensor:
    return tensor.view_as(tensor)


def _sum(tensor: Tensor, group: Group) -> Tensor:
    return group.sum_(tensor.clone(memory_format=torch.contiguous_format))


def _take(whole: Tensor, parts: Parts) -> Tensor:
    return whole.narrow(parts.dim, parts.start, parts.length).clone(memory_format=torch.contiguous_format)


def _gather(part: Tensor, parts: Parts) -> Tensor:
    dim, longest = parts.dim % part.ndim, max(parts.sizes)
    if parts.length < longest:  # an all-gather takes equal parts
        part = F.pad(part, (0, 0) * (part.ndim - 1 - dim) + (0, longest - parts.length))
    padded = [part.new_empty(part.shape) for _ in parts.sizes]
    dist.all_gather(padded, part.contiguous(), parts.group.handle)
    return torch.cat([each.narrow(dim, 0, size) for each, size in zip(padded, parts.sizes, strict=True)], dim)


summed = differentiable(_sum, _unchanged)
# For a tensor that all ranks have, and that each uses for its own part of the work.
with_summed_gradient = differentiable(_unchanged, _sum)
exchanged = differentiable(
    lambda rows, group, *counts: group.all_to_all(rows, *counts),
    lambda rows, group, *counts: group.all_to_all(rows, *counts[::-1]),
)
_own, _whole = differentiable(_take, _gather), differentiable(_gather, _take)
