"""When all ranks are at the same step, and so can log it, save, evaluate or stop."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from shardtrain.stopwatch import Stopwatch
from shardtrain.training.hooks.base import Hook
from shardtrain.update.statistics import Statistics
from shardtrain.update.updater import Outcome


@dataclass(frozen=True)
class SyncPoint:
    outcomes: Sequence[Outcome]  # over all ranks, of each step since the last meeting
    stop: bool


class SyncPoints:
    """The usual one: all ranks take every step together."""

    hooks: Sequence[Hook] = ()  # its own, which come after a run's others

    def kept(self) -> AbstractContextManager[None]:
        """Around the loop."""
        return nullcontext()

    def meet(
        self, sums: Statistics, outcome: Outcome, is_last: bool, stopwatch: Stopwatch
    ) -> SyncPoint | None:
        """After each update. None: other ranks may be at other steps, and nothing may wait for them."""
        return SyncPoint([outcome], sums.stop)

    def puts_off(self, reason: str) -> bool:
        """Whether an early end must wait. If so, it is asked for again when the time has come."""
        return False
