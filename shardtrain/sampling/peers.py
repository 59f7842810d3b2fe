"""What the ranks owe each other while they sample and score, each at its own pace."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

import torch

from shardtrain.config.ranks import is_launched
from shardtrain.distributed.mesh import Mesh
from shardtrain.terminal import report_failure

T = TypeVar("T")


@dataclass(frozen=True)
class Peers:
    """The ranks of `mesh.in_step`. Without a mesh, this process alone."""

    mesh: Mesh | None = None

    @property
    def counts_samples(self) -> bool:
        return self.mesh is None or self.mesh.counts_samples

    def gather(self, value: T) -> list[T]:
        """A rank that is early has not stalled."""
        if self.mesh is None:
            return [value]
        with self.mesh.world.waiting():
            return self.mesh.in_step.gather(value)

    def any(self, flag: bool) -> bool:
        """On the host, so that no GPU is waited for."""
        return bool(self.mesh.in_step.sum_(torch.tensor(int(flag)))) if self.mesh else flag

    def once_for_these_samples(self, function: Callable[[], T]) -> T:
        """Ranks that split a layer have the same samples. The first works for all, so that they agree."""
        if self.mesh is None or self.mesh.tp.size == 1:
            return function()
        with self.mesh.world.waiting() if self.mesh.tp.index else nullcontext():
            return self.mesh.tp.gather(None if self.mesh.tp.index else function())[0]  # type: ignore[return-value]

    def tick(self) -> None:
        if self.mesh:
            self.mesh.world.tick()

    @contextmanager
    def busy_with(self, activity: str) -> Iterator[None]:
        """Around a user's code. If it hangs, the job ends with a message that names it."""
        if self.mesh is None:
            yield
            return
        world = self.mesh.world
        seconds = None if is_launched() else world.stall_timeout_s  # launched ranks have a watchdog
        with world.busy_with(activity), _deadline(seconds, activity) if seconds else nullcontext():
            yield
        world.tick()


@contextmanager
def _deadline(seconds: float, activity: str) -> Iterator[None]:
    """For a process without a launcher. An exception could be caught by the code that hangs."""

    def give_up() -> None:
        report_failure(f"No progress for {seconds:g} s (backend.timeout_s), in {activity}.")
        os._exit(1)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
