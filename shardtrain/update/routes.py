"""Which rank steps which tensor in the owner exchange, and what travels between them. Pure arithmetic.

Every rank finds the same owners. It works out only its own routes, in time that is linear in the chunks and
in the ranks.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, groupby, zip_longest
from math import prod

from shardtrain.distributed.shard import Range, balanced_sizes, even_range
from shardtrain.optim.base import pack
from shardtrain.update.groups import Options
from shardtrain.update.methods import Method, Shape

Buckets = Sequence[Sequence["Chunk"]]  # of one owner, one for each round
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


@dataclass(frozen=True)
class Lineup:
    """Ranges in the order in which a collective carries them, and how many elements each rank has."""

    ranges: list[Range]
    sizes: list[int]

    @staticmethod
    def of(by_rank: Sequence[Sequence[Range]]) -> "Lineup":
        sizes = [sum(each.length for each in ranges) for ranges in by_rank]
        return Lineup(list(chain.from_iterable(by_rank)), sizes)


@dataclass(frozen=True)
class ShardRoute:
    """One rank's part in one round within a replica. Gradients go from `held` to `owned`, weights back."""

    chunks: Sequence[Chunk]  # this rank's bucket
    held: Lineup  # what this rank holds of the round's chunks, by owner
    owned: Lineup  # its bucket, by holder


@dataclass(frozen=True)
class ReplicaRoute:
    """One rank's part in giving a bucket of new weights to every rank along `dp_replicate`.

    An all-gather takes equal splits, and owners have unequal ones. Padding those could multiply the bytes,
    so an all-to-all first evens them out.
    """

    ranges: list[Range]  # the whole bucket, by the replica that stepped them
    stepped: list[Range]  # those of this replica
    sent: list[int]  # how much of `stepped` falls in each even split
    received: list[int]  # how much of this rank's even split each replica has stepped
    split: int  # the length of an even split; the last ones are padded to it


def held_ranges(chunks: Iterable[Chunk], held: Mapping[str, Range]) -> list[Range]:
    """What a rank holds of each chunk, if it holds any. `held` is its range of each parameter."""
    return _not_empty(chunk.overlap(held[chunk.name]) for chunk in chunks)


def ranges_for_owners(owners: Sequence[Buckets], held: Mapping[str, Range]) -> list[list[Range]]:
    """What a rank tells each owner at set-up: what it holds of each of that one's chunks, empty or not."""
    return [[chunk.overlap(held[chunk.name]) for chunk in chain(*buckets)] for buckets in owners]


def shard_routes(
    owners: Sequence[Buckets], rank: int, held: Mapping[str, Range], told: Sequence[Sequence[Range]]
) -> list[ShardRoute]:
    """A route for each round. `told` is what each rank's `ranges_for_owners` has for this one."""
    routes, first = [], 0
    for buckets in zip_longest(*owners, fillvalue=()):
        mine = buckets[rank]
        by_owner = [held_ranges(bucket, held) for bucket in buckets]
        by_holder = [_not_empty(theirs[first : first + len(mine)]) for theirs in told]
        routes.append(ShardRoute(mine, Lineup.of(by_owner), Lineup.of(by_holder)))
        first += len(mine)
    return routes


def replica_routes(stepped: Sequence[Sequence[Range]], replica: int, limit: int) -> list[ReplicaRoute]:
    """A route for each `limit` elements. `stepped` is what each replica has updated of this rank's ranges."""
    replicas, routes = len(stepped), []
    for by_replica in _mixed_buckets(stepped, limit):
        lineup = Lineup.of(by_replica)
        stops = list(accumulate(lineup.sizes))
        uneven = list(zip([0, *stops[:-1]], stops, strict=True))
        even = [even_range(stops[-1], index, replicas) for index in range(replicas)]
        sent = [_in_common(uneven[replica], split) for split in even]
        received = [_in_common(split, even[replica]) for split in uneven]
        routes.append(ReplicaRoute(lineup.ranges, by_replica[replica], sent, received, split=even[0][1]))
    return routes


def _mixed_buckets(stepped: Sequence[Sequence[Range]], limit: int) -> Iterator[list[list[Range]]]:
    """Buckets of `limit` elements, by replica. Replicas take turns, so that many links send at once."""
    turns = sorted((turn, replica) for replica, ranges in enumerate(stepped) for turn in range(len(ranges)))
    bucket: list[list[Range]] = [[] for _ in stepped]
    room = limit
    for turn, replica in turns:
        whole = stepped[replica][turn]
        start, stop = whole.start, whole.stop
        while start < stop:
            taken = min(room, stop - start)
            bucket[replica].append(Range(whole.name, start, start + taken))
            start, room = start + taken, room - taken
            if not room:
                yield bucket
                bucket, room = [[] for _ in stepped], limit
    if room < limit:
        yield bucket


def _not_empty(ranges: Iterable[Range]) -> list[Range]:
    return [each for each in ranges if each.length]


def _in_common(first: tuple[int, int], second: tuple[int, int]) -> int:
    return max(0, min(first[1], second[1]) - max(first[0], second[0]))
