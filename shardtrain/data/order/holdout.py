"""`data.eval_fraction`: evaluation samples taken from the training data.

The choice does not depend on the recipe's seed, so runs with different seeds are scored on the same samples.
"""

import hashlib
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
    return split_at(samples, _spread(len(samples), _held_out_count(len(samples), fraction)))


def split_at(samples: Any, held_out: np.ndarray) -> tuple[Samples, Samples]:
    """`held_out` has indices in ascending order."""
    return _Rest(samples, held_out - np.arange(len(held_out))), Subset(samples, held_out.tolist())


def held_out_groups(keys: np.ndarray, fraction: float, spares_large: bool) -> np.ndarray:
    """The keys to hold out, given each sample's. Without equal keys, that is `hold_out_spread`'s choice."""
    groups, first, sizes = np.unique(keys, return_index=True, return_counts=True)
    wanted, order = _held_out_count(len(keys), fraction), first.argsort()
    if spares_large:  # one much-copied row must not become the whole evaluation
        order = order[sizes[order] <= max(wanted, np.median(sizes))]
    return groups[order[_spread(len(order), max(1, round(len(order) * fraction)))]]


def key_of(*parts: np.ndarray | bytes) -> int:
    """A 63-bit hash of a sample's content."""
    digest = hashlib.blake2b(digest_size=8)
    for part in parts:
        digest.update(len(part).to_bytes(8) + (part if isinstance(part, bytes) else part.tobytes()))
    return int.from_bytes(digest.digest()) >> 1


def none_left() -> UserError:
    return UserError(
        "data.eval_fraction: the held-out rows and their copies leave none to train on. Use more varied "
        "data or a smaller fraction, or set data.group_copies: false to let copies fall on both sides."
    )


def _spread(size: int, count: int) -> np.ndarray:
    """One index at random from each of equal stretches, which is fair to data that is sorted by class."""
    edges = np.arange(count + 1) * size // count
    return np.random.RandomState(0).randint(edges[:-1], edges[1:])  # its output is frozen across versions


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
