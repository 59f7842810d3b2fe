"""Turning what FSDP holds of a split model into ranges, with each element on one rank of a replica.

Where a group's ranks hold the same rows, each becomes responsible for some of those, in all their columns:

    columns   it has a box of each row; an all-to-all trades that for whole rows, and back after the update
    whole     it has all of each row; it takes its own, and is sent the others after the update
"""

from collections.abc import Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor

from shardtrain.distributed.collectives import Parts
from shardtrain.distributed.shard import Shard
from shardtrain.distributed.world import Group
from shardtrain.optim.base import pack


class Redistribution:
    """`held` is a range of this rank's part of a parameter, and `shard` one of the parameter itself."""

    shard: Shard
    sends_gradient = True

    def __init__(self, held: Shard, group: Group, width: int) -> None:
        self.held, self._width = held, width
        self._rows = Parts.of(len(held.weight) // width, group, 0)
        self.sizes = [rows * width for rows in self._rows.sizes]  # of `held`, by the rank that is responsible
        self.length = self._rows.length * width

    def take_gradient(self, by_rank: Tensor) -> None:
        raise NotImplementedError

    def give_weights(self, by_rank: Tensor) -> None:
        raise NotImplementedError


class ColumnExchange(Redistribution):
    def __init__(self, held: Shard, shape: torch.Size, columns: int, group: Group) -> None:
        super().__init__(held, group, width := columns // group.size)
        start = (held.start // width + self._rows.start) * columns
        device = held.weight.device if held.trainable else "cpu"  # only checkpoints read a frozen one
        weight = torch.empty(self._rows.length * columns, device=device)
        self.shard = Shard(held.name, shape, start, weight, held.trainable)

    def take_gradient(self, by_rank: Tensor) -> None:
        grad = self.held.grad  # it has been sent, so its memory is free
        if grad is None or len(grad) != len(self.shard.weight):
            grad = torch.empty_like(self.shard.weight)
        self._boxes(grad).copy_(by_rank.unflatten(1, (self._rows.length, self._width)))
        self.shard.grad = grad

    def give_weights(self, by_rank: Tensor) -> None:
        by_rank.unflatten(1, (self._rows.length, self._width)).copy_(self._boxes(self.shard.weight))

    def _boxes(self, rows: Tensor) -> Tensor:
        return rows.view(self._rows.length, len(self.sizes), self._width).transpose(0, 1)


class Whole(Redistribution):
    def __init__(self, held: Shard, group: Group, is_partial: bool) -> None:
        super().__init__(held, group, width=1)
        self.sends_gradient = is_partial  # otherwise every rank has worked out the same one
        start = held.start + self._rows.start
        self._own = slice(self._rows.start, self._rows.start + self.length)
        self.shard = Shard(held.name, held.shape, start, held.weight[self._own], held.trainable)

    def keep_gradient(self) -> None:
        self.shard.grad = None if self.held.grad is None else self.held.grad[self._own]

    def take_gradient(self, by_rank: Tensor) -> None:
        self.shard.grad = by_rank.sum(0)

    def give_weights(self, by_rank: Tensor) -> None:
        by_rank.copy_(self.shard.weight)


def trade_gradients(trades: Sequence[Redistribution], group: Group, bucket_mb: float) -> None:
    for trade in trades:
        if isinstance(trade, Whole) and not trade.sends_gradient:
            trade.keep_gradient()
    for bucket in _buckets([trade for trade in trades if trade.sends_gradient], bucket_mb):
        grads = [torch.zeros_like(t.held.weight) if t.held.grad is None else t.held.grad for t in bucket]
        pieces, sizes = _by_rank(grads, bucket)
        own = sizes[group.index]
        arrived = group.all_to_all(torch.cat(pieces), sizes, [own] * group.size).view(group.size, own)
        for trade, by_rank in zip(bucket, arrived.split([t.length for t in bucket], 1), strict=True):
            trade.take_gradient(by_rank)


def trade_weights(trades: Sequence[Redistribution], group: Group, bucket_mb: float) -> None:
    for bucket in _buckets(trades, bucket_mb):
        pieces, sizes = _by_rank([trade.held.weight for trade in bucket], bucket)
        own = sizes[group.index]
        outgoing = pieces[0].new_empty(group.size, own)
        for trade, by_rank in zip(bucket, outgoing.split([t.length for t in bucket], 1), strict=True):
            trade.give_weights(by_rank)
        arrived = group.all_to_all(outgoing.view(-1), [own] * group.size, sizes)
        torch._foreach_copy_(pieces, arrived.split([len(piece) for piece in pieces]))


def _by_rank(held: list[Tensor], trades: list[Redistribution]) -> tuple[list[Tensor], list[int]]:
    """Views of the tensors in the order of the ranks that are responsible, and how much each rank has."""
    of_ranks = list(
        zip(*(tensor.split(t.sizes) for tensor, t in zip(held, trades, strict=True)), strict=True)
    )
    return list(chain.from_iterable(of_ranks)), [sum(map(len, views)) for views in of_ranks]


def _buckets(trades: Sequence[Redistribution], bucket_mb: float) -> Iterator[list[Redistribution]]:
    return pack(trades, lambda trade: trade.held.weight.nbytes, bucket_mb * 1e6)
