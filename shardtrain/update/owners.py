"""Which rank steps which tensor. Pure arithmetic on shapes, the same on every rank."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from math import prod

from shardtrain.distributed.shard import Range, balanced_sizes
from shardtrain.optim.batching import pack
from shardtrain.update.groups import Options
from shardtrain.update.methods import Method, Shape

# The cuts never depend on the ranks, so that neither does the result. A resume recuts state if they move.
SMALLEST_CHUNK = 2**14
MOST_CUTS = 4096


@dataclass(frozen=True, slots=True)
class Chunk(Range):
    """A range that an owner steps as a tensor: a whole parameter or, if that changes nothing, some rows."""

    shape: tuple[int, ...]
    cost: int  # the elements of its optimizer state


def cut_chunks(shapes: Mapping[str, Shape], options: Mapping[str, Options], method: Method) -> list[Chunk]:
    """Cuts large tensors where that changes nothing, so that an embedding cannot outweigh a rank's share."""
    target = max(SMALLEST_CHUNK, sum(prod(shapes[name]) for name in options) // MOST_CUTS)
    chunks = []
    for name, own in options.items():
        shape, settings = tuple(shapes[name]), method.options | own
        cuts = [(0, shape)]
        if shape and (run := method.independent_rows(shape, settings)):
            row = prod(shape[1:])
            rows = run * -(-target // (run * row))
            firsts = range(0, max(1, shape[0] - rows + 1), rows)  # the last chunk takes the remainder
            stops = [*firsts[1:], shape[0]]
            cuts = [
                (first * row, (stop - first, *shape[1:])) for first, stop in zip(firsts, stops, strict=True)
            ]
        for start, cut in cuts:
            chunks.append(Chunk(name, start, start + prod(cut), cut, method.state_elements(cut, settings)))
    return chunks


def share_matrices(held: Iterable[Range], shapes: Mapping[str, Shape], replicas: int) -> list[list[Chunk]]:
    """For each replica, its share of the whole matrices that a rank holds of some stacks."""
    shares: list[list[Chunk]] = [[] for _ in range(replicas)]
    for turn, each in enumerate(held):
        matrix = tuple(shapes[each.name][1:])
        size, start = prod(matrix), each.start
        for place, count in enumerate(balanced_sizes(each.length // size, replicas)):
            if count:  # the larger shares go round
                chunk = Chunk(each.name, start, start + count * size, (count, *matrix), cost=0)
                shares[(turn + place) % replicas].append(chunk)
                start = chunk.stop
    return shares


def assign_buckets(
    chunks: list[Chunk],
    method: Method,
    ranks: int,
    bucket_mb: float,
    homes: Mapping[Chunk, int] | None = None,
) -> list[list[list[Chunk]]]:
    """For each rank, the chunks that it owns, in the buckets in which they travel.

    `homes` gives the rank that already holds all of a chunk, if one does: there it need not travel.
    """
    if method.needs == "model":
        return [[chunks], *([] for _ in range(ranks - 1))]
    owned: list[list[Chunk]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    dearest_first = sorted(chunks, key=lambda chunk: (-chunk.cost, chunk.shape))
    for cost, run in groupby(dearest_first, key=lambda chunk: chunk.cost):
        alike, places = list(run), Counter[int]()
        for _ in alike:  # a place for each, on the idlest rank
            load, rank = loads[0]
            places[rank] += 1
            heapq.heapreplace(loads, (load + cost, rank))
        travellers = []
        for chunk in alike:
            if places[home := (homes or {}).get(chunk, -1)]:
                places[home] -= 1
                owned[home].append(chunk)
            else:
                travellers.append(chunk)
        for chunk, rank in zip(travellers, places.elements(), strict=True):
            owned[rank].append(chunk)
    return [list(pack(mine, lambda chunk: 4 * chunk.length, bucket_mb * 1e6)) for mine in owned]
