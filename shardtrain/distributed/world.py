"""The ranks of a job, and the groups that they form."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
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

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. For set-up, not for a step."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.handle)
        return values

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
    _groups: dict[tuple[int, int], Group] = field(default_factory=dict)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def everyone(self) -> Group:
        return self.group(self.size)

    def tick(self) -> None:
        self.ticks += 1

    @contextmanager
    def expect_progress(self, timeout_s: float) -> Iterator[None]:
        """Inside this block, the watchdog ends the job if a rank goes so long without a tick."""
        self.stall_timeout_s = timeout_s
        try:
            yield
        finally:
            self.stall_timeout_s = None

    def group(self, span: int, stride: int = 1) -> Group:
        """Every `stride`-th rank in this rank's run of `span`. All ranks must ask in the same order."""
        if span == stride:
            span = stride = 1
        if (span, stride) not in self._groups:
            groups = [
                list(range(first + offset, first + span, stride))
                for first in range(0, self.size, span)
                for offset in range(stride)
            ]
            if len(groups) == 1:
                handle = dist.group.WORLD
            else:
                handle, _ = dist.new_subgroups_by_enumeration(groups, timeout=self.collective_timeout)
            assert handle is not None
            mine = next(ranks for ranks in groups if self.rank in ranks)
            self._groups[span, stride] = Group(tuple(mine), mine.index(self.rank), handle)
        return self._groups[span, stride]


@dataclass(frozen=True)
class Layout:
    """Who shares what with this rank.

    On 8 ranks in teams of 4 and copies of 2, rank 5 has the team 4-7, the copy 4-5, the mirrors 5 and 7,
    and the peers 1 and 5.
    """

    world: World
    team: Group  # ranks that average their gradients: everyone, or one replica under DeMo
    copy: Group  # ranks whose shards add up to one copy of the model
    mirrors: Group  # ranks of the team that hold the same ranges as this one
    peers: Group  # this rank's counterpart in every team

    @classmethod
    def create(cls, world: World, team_size: int, copy_size: int) -> "Layout":
        return cls(
            world,
            team=world.group(team_size),
            copy=world.group(copy_size),
            mirrors=world.group(team_size, copy_size),
            peers=world.group(world.size, team_size),
        )
