"""With another batch size, the order of samples goes on where it was."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shardtrain.data.order.mixture import Mixture
from shardtrain.data.order.permutation import permute
from shardtrain.data.order.steps import Order, OrderOrigin
from shardtrain.seeds import derive_seed

SIZE = 23


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    legs=st.lists(st.tuples(st.integers(1, SIZE), st.integers(1, 9)), min_size=1, max_size=4),
    shuffle=st.booleans(),
    drop_last=st.booleans(),
    mixed=st.booleans(),
)
def test_the_order_is_that_of_a_reader_who_takes_more_or_fewer_at_a_time(legs, shuffle, drop_last, mixed):
    dataset = Mixture([range(5), range(SIZE - 5)], [1, 2]) if mixed else range(SIZE)
    origin, step, epoch, place, seen = OrderOrigin(), 0, 1, 0, 0
    for size, steps in legs:
        order = Order(dataset, size, seed=1, shuffle=shuffle, drop_last=drop_last, origin=origin)
        for _ in range(steps):
            if drop_last and SIZE - place < size:
                epoch, place = epoch + 1, 0
            places = np.arange(place, min(place + size, SIZE))
            if mixed:
                expected = dataset.draw(places - place + seen, 1 if shuffle else None)
            else:
                expected = permute(places, SIZE, derive_seed(1, "order", epoch)) if shuffle else places
            step, place, seen = step + 1, place + len(places), seen + len(places)
            assert order.indices(step) == expected.tolist()
            assert (order.epoch(step), order.samples_seen(step)) == (epoch, seen)
            ends_epoch = SIZE - place < (size if drop_last else 1)
            assert (order.last_step_of(epoch) == step) == ends_epoch
            if ends_epoch:
                epoch, place = epoch + 1, 0
        origin = OrderOrigin.from_stored(order.origin_after(step).stored())
