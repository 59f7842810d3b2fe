import random
from functools import partial

import pytest

from shardtrain.data.order.ramp import Ramp, RampedOrder
from shardtrain.data.order.steps import Order, OrderOrigin


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_ramp_cuts_the_same_epochs_into_other_batches_from_any_step(drop_last):
    draw = random.Random(0).randint
    for _ in range(60):
        length, full = draw(9, 30), draw(1, 9)
        stages = [{"steps": draw(1, 6), "train_batch_size": draw(1, 9)} for _ in range(draw(1, 3))]
        sizes = [stage["train_batch_size"] for stage in stages for _ in range(stage["steps"])] + [full] * 200
        batches, last_steps = [], {}
        for epoch in (1, 2, 3):
            rest = Order(range(length), length, seed=1).indices(epoch)
            while len(rest) >= (sizes[len(batches)] if drop_last else 1):
                batches.append(rest[: sizes[len(batches)]])
                rest = rest[len(batches[-1]) :]
            last_steps[epoch] = len(batches)

        order_of = partial(Order, range(length), seed=1, drop_last=drop_last)
        whole = RampedOrder(order_of, Ramp.of(stages), full, OrderOrigin())
        stop = draw(1, len(batches))
        resumed = RampedOrder(order_of, Ramp.of(stages), full, whole.at(stop).end_of(stop))
        steps = range(1, len(batches) + 1)
        assert [whole.at(step).indices(step) for step in steps] == batches
        assert [resumed.at(step).indices(step) for step in steps[stop:]] == batches[stop:]
        assert {epoch: whole.last_step_of(epoch) for epoch in last_steps} == last_steps
        assert resumed.last_step_of(3) == len(batches)
        assert whole.samples_seen(len(batches)) == sum(map(len, batches))
