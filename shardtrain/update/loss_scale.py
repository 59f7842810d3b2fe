"""What decides that a step is skipped: one loss scale for all ranks, and the recent gradient norms."""

from collections import deque
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

from shardtrain.config.schema.steering import SpikesConfig

GROWTH_INTERVAL = 1000


@dataclass
class LossScale:
    """Every rank feeds this the same, reduced, verdicts, so their copies never differ."""

    value: float = 1.0
    dynamic: bool = False
    good_steps: int = 0  # since the value last changed
    hopeless_steps: int = 0  # skipped in a row, for a reason that no lower scale can remove

    def record_good_step(self) -> None:
        self.hopeless_steps = 0
        self.good_steps += 1
        if self.dynamic and self.good_steps >= GROWTH_INTERVAL:
            self.value, self.good_steps = self.value * 2, 0

    def record_skipped_step(self, loss_is_finite: bool) -> None:
        if self.dynamic and loss_is_finite and self.value > 1:
            self.value, self.good_steps = max(1.0, self.value / 2), 0
        else:
            self.hopeless_steps += 1

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["dynamic"] == self.dynamic:  # a run that enters or leaves fp16 starts afresh
            self.value = state["value"]
            self.good_steps, self.hopeless_steps = state["good_steps"], state["hopeless_steps"]


class SpikeFilter:
    """`train.skip_spikes`. Every rank feeds this the same, reduced, norms."""

    def __init__(self, config: SpikesConfig) -> None:
        self._factor = config.factor
        self.recent = deque[float](maxlen=config.window)

    def is_spike(self, norm: float) -> bool:
        """A spike counts as recent too, so norms that stay high are accepted after half a window."""
        is_spike = len(self.recent) == self.recent.maxlen and norm > self._factor * median(self.recent)
        if norm:  # a step without targets says nothing of the usual size
            self.recent.append(norm)
        return is_spike
