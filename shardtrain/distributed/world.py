"""The ranks of a job, and the groups that they form."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardtrain.errors import RunError, ShardtrainError, UserError
from shardtrain.transforms import patched

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    ranks: tuple[int, ...]
    index: int  # this rank's place in `ranks`
    handle: dist.ProcessGroup

    @property
    def size(self) -> int:
        return len(self.ranks)

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.handle)
        return tensor

    def broadcast_(self, tensor: torch.Tensor) -> torch.Tensor:
        """Give every rank the first rank's values."""
        if self.size > 1:
            dist.broadcast(tensor, self.ranks[0], group=self.handle)
        return tensor

    def concatenate(self, part: torch.Tensor) -> torch.Tensor:
        """Every rank's flat `part`, all of one length, end to end."""
        whole = part.new_empty(self.size * len(part))
        dist.all_gather(list(whole.view(self.size, -1)), part, self.handle)
        return whole

    def all_to_all(self, rows: torch.Tensor, sent: Any = None, received: Any = None) -> torch.Tensor:
        """The lists count rows, by rank. Without them, every rank is sent as many."""
        arrived = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, self.handle)
        return arrived

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. For set-up, not for a step."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.handle)
        return values

    def from_first(self, function: Callable[[], T]) -> T:
        """The first rank calls it. Every rank gets its result, or raises the error that it had for a user."""
        outcome: Any = None
        if self.index == 0:
            try:
                outcome = function()
            except ShardtrainError as error:  # the others are waiting, and not every subclass pickles
                outcome = (UserError if isinstance(error, UserError) else RunError)(str(error))
        if isinstance(outcome := self.gather(outcome)[0], ShardtrainError):
            raise outcome
        return outcome

    def all_have(self, number: int) -> bool:
        """Whether every rank gave this same number. It takes one collective, where `gather` takes two."""
        extremes = torch.tensor([number, -number])
        if self.size > 1:
            dist.all_reduce(extremes, dist.ReduceOp.MAX, group=self.handle)
        return not extremes.sum()

    def barrier(self) -> None:
        self.sum_(torch.zeros(1))


@dataclass
class World:
    rank: int
    size: int
    device: torch.device
    store: dist.Store
    collective_timeout: timedelta
    ticks: int = 0  # counts progress, for the watchdog
    stall_timeout_s: float | None = None
    activity: str | None = None  # the user's code that is running, for the watchdog to name
    meshes: dict[Any, Any] = field(default_factory=dict)  # for `Mesh.of`

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @cached_property
    def everyone(self) -> Group:
        assert dist.group.WORLD is not None
        return Group(tuple(range(self.size)), self.rank, dist.group.WORLD)

    def tick(self) -> None:
        self.ticks += 1

    def expect_progress(self, timeout_s: float) -> AbstractContextManager[None]:
        """Inside this block, the watchdog ends the job if a rank goes so long without a tick."""
        return patched(self, "stall_timeout_s", timeout_s)

    def busy_with(self, activity: str) -> AbstractContextManager[None]:
        return patched(self, "activity", activity)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """A pause in `expect_progress`, for a rank that waits for others which are making some."""
        timeout_s, self.stall_timeout_s = self.stall_timeout_s, None
        yield
        self.tick()
        self.stall_timeout_s = timeout_s
