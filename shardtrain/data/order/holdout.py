"""`data.eval_fraction`: evaluation samples taken from the training data.

The choice does not depend on the recipe's seed, so runs with different seeds are scored on the same samples.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import Subset

from shardtrain.data.samples import Samples
from shardtrain.errors import UserError


def hold_out_end(samples: Any, fraction: float) -> tuple[Samples, Samples]:
    """For running text, where a held-out window between two trained ones would be too easy."""
    kept = len(samples) - _held_out_count(len(samples), fraction)
    return Subset(samples, range(kept)), Subset(samples, range(kept, len(samples)))


def hold_out_spread(samples: Any, fraction: float) -> tuple[Samples, Samples]:
    """One sample at random from each of equal stretches, which is fair to data that is sorted by class."""
    count = _held_out_count(len(samples), fraction)
    edges = np.arange(count + 1) * len(samples) // count
    held_out = np.random.RandomState(0).randint(edges[:-1], edges[1:])  # its output is frozen across versions
    return _Rest(samples, held_out - np.arange(count)), Subset(samples, held_out.tolist())


@dataclass(frozen=True)
class _Rest:
    dataset: Samples
    kept_before: np.ndarray
    """For each held-out sample, how many samples before it are kept."""

    def __len__(self) -> int:
        return len(self.dataset) - len(self.kept_before)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index + int(self.kept_before.searchsorted(index, side="right"))]


def _held_out_count(size: int, fraction: float) -> int:
    count = max(1, round(size * fraction))
    if count >= size:
        raise UserError(
            f"data.eval_fraction: holding out {count} of {size} samples leaves none to train on. "
            "Use more data or a smaller fraction."
        )
    return count
