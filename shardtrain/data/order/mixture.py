"""Several sources, drawn from by weight."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

from shardtrain.data.order.permutation import permute
from shardtrain.seeds import derive_seed


class Mixture(ConcatDataset[Any]):
    """The sources end to end. `draw` says which of their samples to take when."""

    def __init__(self, sources: Sequence[Any], weights: Sequence[float]) -> None:
        super().__init__(sources)
        self.weights = list(weights)

    def draw(self, positions: np.ndarray, seed: int | None) -> np.ndarray:
        """The samples at `positions`, counted from the start of the run. Without a seed, nothing is shuffled.

        The sources take evenly spaced turns, so every batch holds them near their weights. Each goes through
        all of its samples before it repeats one, whatever the epoch.
        """
        indices = np.empty_like(positions)
        unclaimed = np.arange(len(positions))
        for source, first in enumerate([0, *self.cumulative_sizes[:-1]]):
            share = self.weights[source] / sum(self.weights[source:])
            earlier_turns = (positions * share).astype(np.int64)
            its_turn = ((positions + 1) * share).astype(np.int64) > earlier_turns
            indices[unclaimed[its_turn]] = first + self._sample_at(source, earlier_turns[its_turn], seed)
            # The later sources share the remaining positions, numbered anew.
            unclaimed, positions = unclaimed[~its_turn], (positions - earlier_turns)[~its_turn]
        return indices

    def _sample_at(self, source: int, turns: np.ndarray, seed: int | None) -> np.ndarray:
        size = len(self.datasets[source])  # type: ignore[arg-type]
        laps, indices = np.divmod(turns, size)
        if seed is not None:
            for lap in np.unique(laps).tolist():
                in_lap = laps == lap
                indices[in_lap] = permute(indices[in_lap], size, derive_seed(seed, "mixture", source, lap))
        return indices
