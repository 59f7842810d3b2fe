"""What travels between which ranks in the owner exchange. Pure arithmetic on ranges.

A rank works out only its own routes, in time that is linear in the chunks and in the ranks.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, zip_longest

from shardtrain.distributed.shard import Range, even_range
from shardtrain.update.owners import Chunk

Buckets = Sequence[Sequence[Chunk]]  # of one owner, one for each round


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
