"""A batch size that changes from step to step."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise

from shardtrain.data.order.steps import Order, OrderOrigin


@dataclass(frozen=True)
class Ramp:
    """The sizes of a run's first steps."""

    last_steps: tuple[int, ...] = ()  # of each stage
    sizes: tuple[int, ...] = ()

    @classmethod
    def of(cls, stages: Iterable[Mapping[str, int]]) -> "Ramp":
        """From `batch.ramp`, as a recipe and a checkpoint have it."""
        stages = list(stages)
        last_steps = accumulate(stage["steps"] for stage in stages)
        return cls(tuple(last_steps), tuple(stage["train_batch_size"] for stage in stages))

    def size_at(self, step: int, afterwards: int) -> int:
        return (*self.sizes, afterwards)[bisect_left(self.last_steps, step)]

    def samples_until(self, step: int, afterwards: int) -> int:
        """Up to and including `step`, if every batch is full."""
        edges = pairwise(min(step, edge) for edge in (0, *self.last_steps, step))
        return sum(
            (last - first) * size
            for (first, last), size in zip(edges, (*self.sizes, afterwards), strict=True)
        )


class RampedOrder:
    """An `Order` for each size. Each starts at the sample where the one before left off."""

    def __init__(
        self, order_of: Callable[..., Order], ramp: Ramp, full_size: int, origin: OrderOrigin
    ) -> None:
        self._last_steps = [step for step in ramp.last_steps if step > origin.step]
        self._orders: list[Order] = []
        for last_step in self._last_steps:
            self._orders.append(order_of(ramp.size_at(last_step, full_size), origin=origin))
            origin = self._orders[-1].end_of(last_step)
        self._orders.append(order_of(full_size, origin=origin))
        self.steps_per_epoch = self._orders[-1].steps_per_epoch  # at the full size

    def at(self, step: int) -> Order:
        return self._orders[bisect_left(self._last_steps, step)]

    def samples_seen(self, step: int) -> int:
        return self.at(step).samples_seen(step)

    def position_after(self, step: int) -> OrderOrigin:
        """Where the next step begins."""
        return self.at(step + 1).origin_after(step)

    def last_step_of(self, epoch: int) -> int:
        for order, last_step in zip(self._orders, self._last_steps, strict=False):
            if order.last_step_of(epoch) < last_step:
                return order.last_step_of(epoch)
        return self._orders[-1].last_step_of(epoch)
