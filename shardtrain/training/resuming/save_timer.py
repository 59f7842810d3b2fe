"""Checkpoints that are due by the clock."""

import time

import torch

from shardtrain.distributed.world import Group

LONGEST_STRIDE = 16  # steps, in case they suddenly get slower


class SaveTimer:
    """The first rank's clock decides. The others hear from it only every few steps until the time is near."""

    def __init__(self, every_s: float, ranks: Group, step: int) -> None:
        self._every_s, self._ranks = every_s, ranks
        self.restart(step)

    def restart(self, step: int) -> None:
        self._saved_at, self._saved_step, self._next_look = time.monotonic(), step, step + 1

    def is_due(self, step: int) -> bool:
        """All ranks ask together."""
        if step < self._next_look:
            return False
        elapsed = torch.tensor([time.monotonic() - self._saved_at], dtype=torch.float64, device="cpu")
        elapsed_s = self._ranks.broadcast_(elapsed).item()
        steps_left = (self._every_s / elapsed_s - 1) * (step - self._saved_step)
        self._next_look = step + min(int(steps_left / 2), LONGEST_STRIDE)
        return elapsed_s >= self._every_s
