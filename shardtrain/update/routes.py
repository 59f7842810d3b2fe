"""What travels between which ranks in the owner exchange. Pure arithmetic on ranges.

A rank works out only its own routes, in time that is linear in the pieces and in the ranks.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, zip_longest
from typing import NamedTuple

from shardtrain.distributed.shard import even_range
from shardtrain.update.owners import Piece

Range = tuple[int, int]  # start and stop among a parameter's flattened elements
Buckets = Sequence[Sequence[Piece]]  # of one owner, one for each round


class Segment(NamedTuple):
    """A range within a piece."""

    piece: Piece
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Lineup:
    """Segments in the order in which a collective carries them, and how many elements each rank has."""

    segments: list[Segment]
    sizes: list[int]

    @staticmethod
    def of(by_rank: Sequence[Sequence[Segment]]) -> "Lineup":
        sizes = [sum(segment.length for segment in segments) for segments in by_rank]
        return Lineup(list(chain.from_iterable(by_rank)), sizes)


@dataclass(frozen=True)
class ShardRoute:
    """One rank's part in one round along `dp_shard`. Gradients go from `held` to `owned`, weights back."""

    pieces: Sequence[Piece]  # this rank's bucket
    held: Lineup  # what this rank holds of the round's pieces, by owner
    owned: Lineup  # its bucket, by holder


@dataclass(frozen=True)
class ReplicaRoute:
    """One rank's part in giving a bucket of new weights to every rank along `dp_replicate`.

    An all-gather takes equal parts, and owners have unequal ones. Padding those could multiply the bytes,
    so an all-to-all first evens them out.
    """

    segments: list[Segment]  # the whole bucket, by the replica that stepped them
    stepped: list[Segment]  # those of this replica
    sent: list[int]  # how `stepped` splits over the even parts
    received: list[int]  # how this rank's even part splits over the replicas
    part: int  # the length of an even part; the last ones are padded to it


def held_segments(pieces: Iterable[Piece], ranges: Mapping[str, Range]) -> list[Segment]:
    """What a rank with these ranges holds of each piece, if it holds any."""
    segments = (_clip(piece, ranges[piece.name]) for piece in pieces)
    return [segment for segment in segments if segment.length > 0]


def ranges_for_owners(owners: Sequence[Buckets], ranges: Mapping[str, Range]) -> list[list[Range]]:
    """What a rank tells each owner at set-up: its range of the parameter behind each of that one's pieces."""
    return [[ranges[piece.name] for bucket in buckets for piece in bucket] for buckets in owners]


def shard_routes(
    owners: Sequence[Buckets], rank: int, ranges: Mapping[str, Range], told: Sequence[Sequence[Range]]
) -> list[ShardRoute]:
    """A route for each round. `told` is what each rank's `ranges_for_owners` has for this one."""
    routes, first = [], 0
    for buckets in zip_longest(*owners, fillvalue=()):
        mine = buckets[rank]
        names, stop = [piece.name for piece in mine], first + len(mine)
        held = [held_segments(bucket, ranges) for bucket in buckets]
        owned = [held_segments(mine, dict(zip(names, theirs[first:stop], strict=True))) for theirs in told]
        routes.append(ShardRoute(mine, Lineup.of(held), Lineup.of(owned)))
        first = stop
    return routes


def replica_routes(stepped: Sequence[Sequence[Segment]], replica: int, limit: int) -> list[ReplicaRoute]:
    """A route for each `limit` elements. `stepped` is what each replica has updated of this rank's ranges."""
    replicas, routes = len(stepped), []
    for by_replica in _mixed_buckets(stepped, limit):
        lineup = Lineup.of(by_replica)
        stops = list(accumulate(lineup.sizes))
        uneven = list(zip([0, *stops[:-1]], stops, strict=True))
        even = [even_range(stops[-1], index, replicas) for index in range(replicas)]
        sent = [_overlap(uneven[replica], part) for part in even]
        received = [_overlap(part, even[replica]) for part in uneven]
        routes.append(ReplicaRoute(lineup.segments, by_replica[replica], sent, received, part=even[0][1]))
    return routes


def _mixed_buckets(stepped: Sequence[Sequence[Segment]], limit: int) -> Iterator[list[list[Segment]]]:
    """Buckets of `limit` elements, by replica. Replicas take turns, so that many links send at once."""
    turns = sorted(
        (turn, replica) for replica, segments in enumerate(stepped) for turn in range(len(segments))
    )
    bucket: list[list[Segment]] = [[] for _ in stepped]
    room = limit
    for turn, replica in turns:
        piece, start, stop = stepped[replica][turn]
        while start < stop:
            taken = min(room, stop - start)
            bucket[replica].append(Segment(piece, start, start + taken))
            start, room = start + taken, room - taken
            if not room:
                yield bucket
                bucket, room = [[] for _ in stepped], limit
    if room < limit:
        yield bucket


def _clip(piece: Piece, held: Range) -> Segment:
    return Segment(piece, max(piece.start, held[0]), min(piece.start + piece.length, held[1]))


def _overlap(first: Range, second: Range) -> int:
    return max(0, min(first[1], second[1]) - max(first[0], second[0]))
