"""A checkpoint, read as if the average of its weights were its weights."""

from typing import Any

from shardtrain.checkpoint.format import EMA, WEIGHT
from shardtrain.checkpoint.reader import Checkpoint


class AveragedCheckpoint(Checkpoint):
    """Frozen weights and buffers have no average, and are read as they are."""

    def read_range(
        self, name: str, start: int, stop: int, section: str = WEIGHT, replica: int | None = None
    ) -> Any:
        is_averaged = section == WEIGHT and self.replicas(EMA) and name in self.manifest.trained
        return super().read_range(name, start, stop, EMA if is_averaged else section, replica)
