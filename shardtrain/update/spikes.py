"""`train.skip_spikes`: telling a step whose gradient norm is far above the recent ones."""

from collections import deque
from statistics import median

from shardtrain.config.schema.spikes import SpikesConfig


class SpikeFilter:
    """Every rank feeds this the same, reduced, norms."""

    def __init__(self, config: SpikesConfig) -> None:
        self._factor = config.factor
        self.recent = deque[float](maxlen=config.window)

    def is_spike(self, norm: float) -> bool:
        """A spike counts as recent too, so norms that stay high are accepted after half a window."""
        is_spike = len(self.recent) == self.recent.maxlen and norm > self._factor * median(self.recent)
        if norm:  # a step without targets says nothing of the usual size
            self.recent.append(norm)
        return is_spike
