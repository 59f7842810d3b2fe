"""What a user's callback sees of a run. It is public: docs/steering.md describes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import SupportsFloat


@dataclass
class Requests:
    """What a callback asked for in one call, on one rank."""

    metrics: dict[str, float] = field(default_factory=dict)
    stop: str | None = None  # the reason
    error: Exception | None = None


@dataclass(frozen=True)
class RunView:
    """Nothing here talks to another rank, so a callback may use it on some ranks and not on others."""

    step: int
    steps: int | None
    rank: int
    world_size: int
    output_dir: Path
    metrics: Mapping[str, float]
    checkpoint: Path | None
    finished: bool
    _requests: Requests = field(default_factory=Requests, repr=False)

    def log(self, **metrics: SupportsFloat) -> None:
        """Add numbers to this step's or this evaluation's line."""
        self._requests.metrics |= {name: float(value) for name, value in metrics.items()}

    def stop(self, reason: str = "") -> None:
        """Make this step the run's last."""
        self._requests.stop = str(reason)
