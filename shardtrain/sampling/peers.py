"""What the ranks owe each other while they sample and score, each at its own pace."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

import torch

from shardtrain.distributed.mesh import Mesh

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
        """Around a user's code, which the watchdog then names if it hangs."""
        with self.mesh.world.busy_with(activity) if self.mesh else nullcontext():
            yield
        self.tick()
