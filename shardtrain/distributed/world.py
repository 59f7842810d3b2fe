"""The ranks of a job, and the groups that they form."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist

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

    def all_to_all(self, parts: torch.Tensor) -> torch.Tensor:
        """Sends the i-th of equal runs of rows to the i-th rank, and returns the runs that were sent here."""
        received = parts.new_empty(parts.shape)
        dist.all_to_all_single(received, parts.contiguous(), group=self.handle)
        return received

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. For set-up, not for a step."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.handle)
        return values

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

    @contextmanager
    def expect_progress(self, timeout_s: float) -> Iterator[None]:
        """Inside this block, the watchdog ends the job if a rank goes so long without a tick."""
        outer, self.stall_timeout_s = self.stall_timeout_s, timeout_s
        try:
            yield
        finally:
            self.stall_timeout_s = outer

    @contextmanager
    def busy_with(self, activity: str) -> Iterator[None]:
        self.activity = activity
        try:
            yield
        finally:
            self.activity = None

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """A pause in `expect_progress`, for a rank that waits for others which are making some."""
        timeout_s, self.stall_timeout_s = self.stall_timeout_s, None
        yield
        self.tick()
        self.stall_timeout_s = timeout_s
