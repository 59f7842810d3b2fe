"""The owner exchange: it shows whole tensors to an optimizer, however the engine has cut them.

Every piece has one owner in the team. A step goes through the owners' buckets in rounds:

    collect   an all-to-all inside each copy brings every owner the gradients of its bucket
    step      the owner's optimizer updates the whole tensors
    return    a second all-to-all takes the new weights back to the ranges that they came from

While one round is stepped, the next is on its way in and the last on its way out. Where the team holds
several copies, each has stepped only its own owners' pieces, and they finish by broadcasting those.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardtrain.distributed.shard import Shard
from shardtrain.distributed.world import Group, Layout
from shardtrain.stopwatch import Stopwatch
from shardtrain.update.groups import Options
from shardtrain.update.local_optimizer import LocalOptimizer, Part
from shardtrain.update.methods import Method
from shardtrain.update.owners import Piece, assign_buckets, cut_pieces

Ranges = dict[str, tuple[int, int]]  # what one rank holds of each parameter


class Span(NamedTuple):
    """The elements that a piece and a rank's range have in common."""

    piece: Piece
    start: int
    stop: int

    def of_shard(self, shard: Shard, tensor: Tensor | None) -> Tensor:
        assert tensor is not None
        return tensor[self.start - shard.start : self.stop - shard.start]

    def of_piece(self, tensor: Tensor) -> Tensor:
        return tensor.view(-1)[self.start - self.piece.start : self.stop - self.piece.start]


def overlaps(pieces: Sequence[Piece], ranges: Ranges) -> list[Span]:
    spans = (
        Span(
            piece,
            max(piece.start, ranges[piece.name][0]),
            min(piece.start + piece.length, ranges[piece.name][1]),
        )
        for piece in pieces
    )
    return [span for span in spans if span.start < span.stop]


class Round:
    """One bucket of every owner in a copy, and the routes between their ranges and their whole tensors."""

    def __init__(
        self, buckets: list[list[Piece]], ranges: list[Ranges], shards: dict[str, Shard], copy: Group
    ) -> None:
        self.pieces = buckets[copy.index]
        self._shards, self._copy = shards, copy
        self._blank = next(iter(shards.values())).weight.new_empty(0)
        held = [overlaps(bucket, ranges[copy.index]) for bucket in buckets]  # by owner
        owned = [overlaps(self.pieces, theirs) for theirs in ranges]  # by holder
        self._held, self._held_sizes = _flatten(held)
        self._owned, self._owned_sizes = _flatten(owned)
        self._held_weights = self._held_views(lambda shard: shard.weight)
        if copy.size == 1:  # nothing has to travel: the owner works on the shards themselves
            self.weights = self._shaped(self._held_weights)
        else:
            self.weights = self._collect(self._held_weights)()
            whole = dict(zip(self.pieces, self.weights, strict=True))
            self._owned_weights = [span.of_piece(whole[span.piece]) for span in self._owned]

    def collect_gradients(self) -> Callable[[], list[Tensor]]:
        """Starts the transfer. The result waits for it, and gives the bucket's whole gradients."""
        grads = self._held_views(lambda shard: shard.grad)
        return (lambda: self._shaped(grads)) if self._copy.size == 1 else self._collect(grads)

    def return_weights(self) -> Callable[[], None]:
        if self._copy.size == 1:
            return lambda: None
        arrive = self._all_to_all(self._owned_weights, self._owned_sizes, self._held_sizes)
        return lambda: _unpack(arrive(), self._held_weights)

    def _collect(self, held: list[Tensor]) -> Callable[[], list[Tensor]]:
        arrive = self._all_to_all(held, self._held_sizes, self._owned_sizes)

        def assemble() -> list[Tensor]:
            whole = {piece: self._blank.new_empty(piece.shape) for piece in self.pieces}
            _unpack(arrive(), [span.of_piece(whole[span.piece]) for span in self._owned])
            return list(whole.values())

        return assemble

    def _all_to_all(self, views: list[Tensor], sent: list[int], received: list[int]) -> Callable[[], Tensor]:
        outgoing, incoming = torch.cat([self._blank, *views]), self._blank.new_empty(sum(received))
        work = dist.all_to_all_single(incoming, outgoing, received, sent, self._copy.handle, async_op=True)

        def arrive() -> Tensor:
            assert work is not None
            work.wait()
            return incoming

        return arrive

    def _held_views(self, select: Callable[[Shard], Tensor | None]) -> list[Tensor]:
        return [span.of_shard(shard := self._shards[span.piece.name], select(shard)) for span in self._held]

    def _shaped(self, views: list[Tensor]) -> list[Tensor]:
        return [view.view(piece.shape) for view, piece in zip(views, self.pieces, strict=True)]


@dataclass(frozen=True)
class Broadcast:
    """This rank's ranges of the pieces that one copy stepped in one round."""

    source: int  # among the mirrors
    weights: list[Tensor]

    def start(self, mirrors: Group) -> Callable[[], None]:
        sending = mirrors.index == self.source
        length = sum(map(len, self.weights))
        packed = torch.cat(self.weights) if sending else self.weights[0].new_empty(length)
        work = dist.broadcast(packed, mirrors.ranks[self.source], mirrors.handle, async_op=True)

        def finish() -> None:
            assert work is not None
            work.wait()
            if not sending:
                _unpack(packed, self.weights)

        return finish


class OwnerExchange:
    def __init__(
        self,
        shards: list[Shard],
        options: dict[str, Options],
        method: Method,
        layout: Layout,
        bucket_mb: float,
    ) -> None:
        self._mirrors, copy = layout.mirrors, layout.copy
        by_name = {shard.name: shard for shard in shards if shard.name in options}
        ranges = copy.gather({name: (shard.start, shard.stop) for name, shard in by_name.items()})
        pieces = cut_pieces({name: shard.shape for name, shard in by_name.items()}, options, method)
        buckets = assign_buckets(pieces, method, layout.team.size, bucket_mb, _homes(pieces, ranges))

        self._rounds: list[tuple[Round, LocalOptimizer | None]] = []
        self._broadcasts: list[Broadcast] = []
        for index in range(max(map(len, buckets))):
            of_team = [owned[index] if index < len(owned) else [] for owned in buckets]
            of_copies = [of_team[first : first + copy.size] for first in range(0, len(of_team), copy.size)]
            round_ = Round(of_copies[self._mirrors.index], ranges, by_name, copy)
            parts = [Part(p.name, p.start, w) for p, w in zip(round_.pieces, round_.weights, strict=True)]
            # An optimizer for each bucket: one that counts its calls must be called once a step.
            self._rounds.append((round_, LocalOptimizer(method, parts, options) if parts else None))
            for source, of_copy in enumerate(of_copies if self._mirrors.size > 1 else []):
                spans = overlaps([piece for bucket in of_copy for piece in bucket], ranges[copy.index])
                weights = [span.of_shard(shard := by_name[span.piece.name], shard.weight) for span in spans]
                if weights:
                    self._broadcasts.append(Broadcast(source, weights))
        self.optimizers = [optimizer for _, optimizer in self._rounds if optimizer is not None]

    def step(self, idle: set[str], lr_scale: float, stopwatch: Stopwatch) -> None:
        """`idle` parameters travel too, which keeps the routes fixed, but the optimizer sees no gradient."""
        in_flight: deque[Callable[[], None]] = deque()
        arriving = self._rounds[0][0].collect_gradients()
        for index, (round_, optimizer) in enumerate(self._rounds):
            grads = arriving()
            if index + 1 < len(self._rounds):
                arriving = self._rounds[index + 1][0].collect_gradients()
            stopwatch.lap("exchange")
            if optimizer is not None:
                used = [None if p.name in idle else g for p, g in zip(round_.pieces, grads, strict=True)]
                optimizer.step(used, lr_scale)
            stopwatch.lap("optimizer")
            in_flight.append(round_.return_weights())
            _drain(in_flight, keep=1)
        _drain(in_flight, keep=0)
        for broadcast in self._broadcasts:
            in_flight.append(broadcast.start(self._mirrors))
            _drain(in_flight, keep=1)
        _drain(in_flight, keep=0)
        stopwatch.lap("exchange")


def _homes(pieces: list[Piece], ranges: list[Ranges]) -> dict[Piece, int]:
    """Under ZeRO 1 and 2, most pieces lie wholly on one rank."""
    return {
        piece: rank
        for rank, held in enumerate(ranges if len(ranges) > 1 else [])
        for piece in pieces
        if held[piece.name][0] <= piece.start and piece.start + piece.length <= held[piece.name][1]
    }


def _drain(in_flight: deque[Callable[[], None]], keep: int) -> None:
    while len(in_flight) > keep:
        in_flight.popleft()()


def _flatten(by_rank: list[list[Span]]) -> tuple[list[Span], list[int]]:
    sizes = [sum(span.stop - span.start for span in spans) for spans in by_rank]
    return [span for spans in by_rank for span in spans], sizes


def _unpack(packed: Tensor, views: list[Tensor]) -> None:
    if views:
        torch._foreach_copy_(views, packed.split([len(view) for view in views]))
