"""Checkpoints that are due by the clock."""

import time

import torch

from shardtrain.distributed.world import Group

LONGEST_STRIDE = 16  # steps, in case they suddenly get slower

# The intervals of automatic checkpoints double from the first to the usual one.
FIRST_INTERVAL_S = 60.0
USUAL_INTERVAL_S = 900.0
TRAINING_PER_SAVING = 50  # they are longer where they would cost more of the time than this allows
LONGEST_INTERVAL_S = 3600.0
_BYTES_PER_S = 2e9  # a guess, until a save has been timed


class SaveTimer:
    """The first rank's clock decides. The others hear from it only every few steps until the time is near."""

    def __init__(self, every_s: float, ranks: Group, step: int) -> None:
        self.every_s, self._ranks = every_s, ranks
        self.restart(step)

    def restart(self, step: int) -> None:
        self._saved_at, self._saved_step, self._next_look = time.monotonic(), step, step + 1

    def is_due(self, step: int) -> bool:
        """All ranks ask together."""
        if step < self._next_look:
            return False
        share = torch.tensor(
            [(time.monotonic() - self._saved_at) / self.every_s], dtype=torch.float64, device="cpu"
        )
        elapsed = self._ranks.broadcast_(share).item()
        steps_left = (1 / elapsed - 1) * (step - self._saved_step)
        self._next_look = step + min(int(steps_left / 2), LONGEST_STRIDE)
        return elapsed >= 1


def first_interval_s(checkpoint_bytes: int) -> float:
    return max(FIRST_INTERVAL_S, _affordable_s(checkpoint_bytes / _BYTES_PER_S))


def next_interval_s(last_interval_s: float, saving_s: float) -> float:
    return max(min(2 * last_interval_s, USUAL_INTERVAL_S), _affordable_s(saving_s))


def _affordable_s(saving_s: float) -> float:
    return min(TRAINING_PER_SAVING * saving_s, LONGEST_INTERVAL_S)
