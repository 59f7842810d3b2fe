"""One loss scale for all ranks, and the limit on steps that are skipped."""

from dataclasses import dataclass
from typing import Any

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
        return {
            "value": self.value,
            "dynamic": self.dynamic,
            "good_steps": self.good_steps,
            "hopeless_steps": self.hopeless_steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["dynamic"] == self.dynamic:  # a run that enters or leaves fp16 starts afresh
            self.value = state["value"]
            self.good_steps, self.hopeless_steps = state["good_steps"], state["hopeless_steps"]
