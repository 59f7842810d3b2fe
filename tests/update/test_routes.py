"""The owner exchange's routes, followed by hand on lists: no process group and no tensor."""

from itertools import chain, islice, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardtrain.distributed.shard import Range
from shardtrain.update.routes import Chunk, ranges_for_owners, replica_routes, shard_routes

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def chunk_of(name, start, length):
    return Chunk(name, start, start + length, (length,), length)


def elements(ranges):
    return [(each.name, index) for each in ranges for index in range(each.start, each.stop)]


def all_to_all(buffers, sent, received):
    ranks = range(len(buffers))
    assert [sum(sizes) for sizes in sent] == [len(buffer) for buffer in buffers]
    assert [[sent[source][target] for source in ranks] for target in ranks] == received
    sources = [iter(buffer) for buffer in buffers]
    return [
        [element for source in ranks for element in islice(sources[source], sent[source][target])]
        for target in ranks
    ]


@st.composite
def layouts(draw):
    """Each rank's ranges and buckets. Ranges and chunks are cut anywhere, and a rank may have neither."""
    ranks = draw(st.integers(1, 5))
    ranges, owned = [{} for _ in range(ranks)], [[] for _ in range(ranks)]
    for name in "abcde"[: draw(st.integers(1, 5))]:
        length = draw(st.integers(0, 12))
        places = st.integers(0, length)
        bounds = pairwise([0, *sorted(draw(places) for _ in range(ranks - 1)), length])
        for rank, held in zip(draw(st.permutations(range(ranks))), bounds, strict=True):
            ranges[rank][name] = Range(name, *held)
        for start, stop in pairwise(sorted({0, length, draw(places), draw(places)})):
            buckets = owned[draw(st.integers(0, ranks - 1))]
            if not buckets or draw(st.booleans()):
                buckets.append([])
            buckets[-1].append(chunk_of(name, start, stop - start))
    return ranges, owned


@seeded
@given(layouts())
def test_owners_get_each_element_of_their_chunks_once_and_return_it_to_its_holder(layout):
    ranges, owners = layout
    messages = [ranges_for_owners(owners, held) for held in ranges]
    by_rank = [
        shard_routes(owners, rank, held, [message[rank] for message in messages])
        for rank, held in enumerate(ranges)
    ]
    for routes in zip(*by_rank, strict=True):
        held, owned = [route.held for route in routes], [route.owned for route in routes]
        for there, back in [(held, owned), (owned, held)]:
            buffers = [elements(lineup.ranges) for lineup in there]
            arrived = all_to_all(buffers, [each.sizes for each in there], [each.sizes for each in back])
            assert arrived == [elements(lineup.ranges) for lineup in back]
        for route in routes:
            assert sorted(elements(route.owned.ranges)) == sorted(elements(route.chunks))
    for routes, held, buckets in zip(by_rank, ranges, owners, strict=True):
        assert [route.chunks for route in routes if route.chunks] == buckets
        travelled = elements(chain(*(route.held.ranges for route in routes)))
        assert sorted(travelled) == elements(held.values())


@seeded
@given(layouts(), st.integers(1, 40))
def test_every_replica_gets_each_stepped_element_once_in_buckets_within_the_limit(layout, limit):
    stepped = [list(chain(*buckets)) for buckets in layout[1]]
    by_replica = [replica_routes(stepped, replica, limit) for replica in range(len(stepped))]
    for routes in zip(*by_replica, strict=True):
        buffers = [elements(route.stepped) for route in routes]
        parts = all_to_all(buffers, [route.sent for route in routes], [route.received for route in routes])
        padded = [
            part + [None] * (route.split - len(part)) for part, route in zip(parts, routes, strict=True)
        ]
        gathered = list(chain(*padded))
        for route in routes:
            expected = elements(route.ranges)
            assert gathered[: len(expected)] == expected
            assert len(gathered) == route.split * len(routes) < len(expected) + len(routes)
            assert len(expected) <= limit
    for routes, own in zip(by_replica, stepped, strict=True):
        assert elements(chain(*(route.stepped for route in routes))) == elements(own)
        assert sorted(elements(chain(*(r.ranges for r in routes)))) == sorted(elements(chain(*stepped)))


@pytest.mark.parametrize("replicas", [2, 8, 64, 512])
def test_neither_collectives_nor_bytes_grow_with_the_replicas(replicas):
    """At 64 and 512, most replicas own nothing: padding to the fullest would multiply the bytes."""
    chunks = [chunk_of(f"{index}", 0, 2**22 * (1 + index % 4)) for index in range(48)]
    stepped = [chunks[replica::replicas] for replica in range(replicas)]
    routes = replica_routes(stepped, 1, limit=2**26)
    assert len(routes) == 8
    assert sum(route.split * replicas for route in routes) == sum(chunk.length for chunk in chunks)
