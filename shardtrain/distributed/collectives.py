"""Collectives that autograd goes through. The ranks of a group compute one and the same loss."""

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
        return _Own.apply(whole, self)

    def whole(self, part: Tensor) -> Tensor:
        return _Whole.apply(part, self)


def summed(partial: Tensor, group: Group) -> Tensor:
    return _Summed.apply(partial, group)


def with_summed_gradient(shared: Tensor, group: Group) -> Tensor:
    """For a tensor that all ranks have, and that each uses for its own part of the work."""
    return _SummedGradient.apply(shared, group)


def exchanged(
    rows: Tensor, group: Group, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """An all-to-all. The lists count rows, by rank. Without them, every rank is sent as many."""
    return _Exchanged.apply(rows, group, sent, received)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: Group) -> Tensor:
        return _sum(partial, group)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None


class _SummedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shared: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return shared.view_as(shared)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _sum(grads[0], ctx.group), None


class _Own(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, parts: Parts) -> Tensor:
        ctx.parts = parts
        return _take(whole, parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _gather(grads[0], ctx.parts), None


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, parts: Parts) -> Tensor:
        ctx.parts = parts
        return _gather(part, parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _take(grads[0], ctx.parts), None


class _Exchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Group, sent: Any, received: Any) -> Tensor:
        ctx.way_back = group, received, sent
        return _exchange(rows, group, sent, received)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(grads[0], *ctx.way_back), None, None, None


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


def _exchange(rows: Tensor, group: Group, sent: list[int] | None, received: list[int] | None) -> Tensor:
    if received is None:
        return group.all_to_all(rows)
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group.handle)
    return arrived
