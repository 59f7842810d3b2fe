from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardtrain.data.order.batches import BatchLayout
from shardtrain.data.order.holdout import hold_out_spread
from shardtrain.data.order.mixture import Mixture
from shardtrain.data.order.permutation import permute
from shardtrain.data.order.steps import Order
from shardtrain.errors import UserError

quick = settings(max_examples=100, deadline=None, derandomize=True, database=None)


@quick
@given(size=st.integers(1, 20_000), seed=st.integers(0, 2**63 - 1))
def test_a_shuffle_holds_each_index_once_and_can_be_read_anywhere(size, seed):
    whole = permute(np.arange(size), size, seed)
    assert np.array_equal(np.sort(whole), np.arange(size))
    assert np.array_equal(permute(np.arange(size // 2, size), size, seed), whole[size // 2 :])


@pytest.mark.parametrize("size", [4000, 70_000])
def test_a_shuffle_keeps_no_trace_of_position_neighbours_or_another_seed(size):
    order = permute(np.arange(size), size, seed=1)
    for other in (np.arange(size), np.roll(order, 1), permute(np.arange(size), size, seed=2)):
        assert abs(np.corrcoef(order, other)[0, 1]) < 4 / size**0.5


def test_the_order_that_checkpoints_rely_on_does_not_change():
    assert Order(range(10), 5, seed=0).indices(3) == [6, 5, 8, 0, 1]
    assert Order(range(10**12), 2, seed=0).indices(10**9) == [560987317167, 710034208464]


@pytest.mark.parametrize(("size", "batch"), [(9, 4), (10_000, 999), (9000, 5000)])
def test_each_epoch_has_each_sample_once_in_a_new_order(size, batch):
    order = Order(range(size), batch, seed=0)
    epochs, seen = {1: [], 2: []}, 0
    for step in range(1, 2 * order.steps_per_epoch + 1):
        epochs[order.epoch(step)] += order.indices(step)
        seen += len(order.indices(step))
        assert order.samples_seen(step) == seen
    assert sorted(epochs[1]) == sorted(epochs[2]) == list(range(size))
    assert epochs[1] != epochs[2]


def test_drop_last_skips_the_short_batch_and_refuses_to_skip_everything():
    order = Order(range(9), 4, seed=0, shuffle=False, drop_last=True)
    assert [order.indices(step) for step in (1, 2, 3)] == [[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 2, 3]]
    assert order.samples_seen(3) == 12
    with pytest.raises(UserError, match="3 training samples do not fill one batch of 4"):
        Order(range(3), 4, seed=0, drop_last=True)


@quick
@given(samples=st.integers(1, 60), micro=st.integers(1, 9), parts=st.integers(1, 3), ranks=st.integers(1, 5))
def test_ranks_share_the_same_micro_batches_whatever_their_number(samples, micro, parts, ranks):
    world_size = parts * ranks
    cuts = [BatchLayout(60, micro, rank, world_size, parts).cuts(samples) for rank in range(world_size)]
    assert len({len(of_rank) for of_rank in cuts}) == 1
    assert any(not any(cut.filler for cut in of_rank) for of_rank in cuts)
    assert all(cut.start < cut.stop <= samples for of_rank in cuts for cut in of_rank)
    for part, members in enumerate(np.array_split(range(samples), parts)):
        of_part = [cut for of_rank in cuts[part * ranks : (part + 1) * ranks] for cut in of_rank]
        expected = [members[start : start + micro].tolist() for start in range(0, len(members), micro)]
        assert [list(range(cut.start, cut.stop)) for cut in of_part if cut.samples] == expected


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_mixture_keeps_its_weights_in_every_batch_and_wears_each_source_evenly(shuffle):
    sizes, weights = {"a": 7, "b": 300, "c": 40}, {"a": 5, "b": 2, "c": 3}
    mixture = Mixture([[(name, i) for i in range(size)] for name, size in sizes.items()], weights.values())
    order, seen = Order(mixture, 20, seed=0, shuffle=shuffle), Counter()
    for step in range(1, 101):
        batch = [mixture[index] for index in order.indices(step)]
        seen.update(batch)
        for name, count in Counter(name for name, _ in batch).items():
            assert abs(count - len(batch) * weights[name] / 10) < 2
    for name, size in sizes.items():
        visits = [seen[name, index] for index in range(size)]
        assert 1 <= min(visits) >= max(visits) - 1


@quick
@given(size=st.integers(10, 300), fraction=st.floats(0.001, 0.9))
def test_holding_out_splits_the_samples_and_keeps_their_order(size, fraction):
    train, held_out = hold_out_spread(range(size), fraction)
    train, held_out = ([part[index] for index in range(len(part))] for part in (train, held_out))
    assert len(held_out) == max(1, round(size * fraction))
    assert train == [index for index in range(size) if index not in held_out]
