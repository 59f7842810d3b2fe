"""Which rank steps which tensor. Pure arithmetic on shapes, the same on every rank."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from math import prod

from shardtrain.update.groups import Options
from shardtrain.update.methods import Method, Shape

# The cuts never depend on the ranks, so that neither does the result. A resume recuts state if they move.
SMALLEST_PIECE = 2**14
MOST_CUTS = 4096


@dataclass(frozen=True)
class Piece:
    """A whole tensor or, where the optimizer treats runs of its rows independently, some of those runs."""

    name: str
    start: int
    shape: tuple[int, ...]
    cost: int

    @property
    def length(self) -> int:
        return prod(self.shape)


def cut_pieces(shapes: Mapping[str, Shape], options: Mapping[str, Options], method: Method) -> list[Piece]:
    """Cuts large tensors where that changes nothing, so that an embedding cannot outweigh a rank's share."""
    target = max(SMALLEST_PIECE, sum(prod(shapes[name]) for name in options) // MOST_CUTS)
    pieces = []
    for name, own in options.items():
        shape, settings = tuple(shapes[name]), method.options | own
        cuts = [(0, shape)]
        if shape and (run := method.independent_rows(shape, settings)):
            row = prod(shape[1:])
            rows = run * -(-target // (run * row))
            firsts = range(0, max(1, shape[0] - rows + 1), rows)  # the last piece takes the remainder
            stops = [*firsts[1:], shape[0]]
            cuts = [
                (first * row, (stop - first, *shape[1:])) for first, stop in zip(firsts, stops, strict=True)
            ]
        pieces += [Piece(name, start, cut, method.state_elements(cut, settings)) for start, cut in cuts]
    return pieces


def assign_buckets(
    pieces: list[Piece],
    method: Method,
    ranks: int,
    bucket_mb: float,
    homes: Mapping[Piece, int] | None = None,
) -> list[list[list[Piece]]]:
    """For each rank, the pieces that it owns, in the buckets in which they travel.

    `homes` gives the rank that already holds all of a piece, if one does: there it need not travel.
    """
    if method.needs == "model":
        return [[pieces], *([] for _ in range(ranks - 1))]
    owned: list[list[Piece]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    dearest_first = sorted(pieces, key=lambda piece: (-piece.cost, piece.shape))
    for cost, run in groupby(dearest_first, key=lambda piece: piece.cost):
        alike, places = list(run), Counter[int]()
        for _ in alike:  # a place for each, on the idlest rank
            load, rank = loads[0]
            places[rank] += 1
            heapq.heapreplace(loads, (load + cost, rank))
        travellers = []
        for piece in alike:
            if places[home := (homes or {}).get(piece, -1)]:
                places[home] -= 1
                owned[home].append(piece)
            else:
                travellers.append(piece)
        for piece, rank in zip(travellers, places.elements(), strict=True):
            owned[rank].append(piece)
    return [_fill_buckets(mine, int(bucket_mb * 1e6) // 4) for mine in owned]


def _fill_buckets(pieces: Iterable[Piece], bucket_elements: int) -> list[list[Piece]]:
    buckets: list[list[Piece]] = []
    room = 0
    for piece in pieces:
        if not buckets or piece.length > room:
            buckets.append([])
            room = bucket_elements
        buckets[-1].append(piece)
        room -= piece.length
    return buckets
