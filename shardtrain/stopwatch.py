"""Where a step's time goes."""

import time
from collections import defaultdict
from itertools import pairwise
from typing import Any

import torch


class Stopwatch:
    """On a GPU a lap is an event in the stream, so that timing makes the host wait only once, in `read`."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._laps: list[tuple[str, Any]] = []
        self.restart()

    def restart(self) -> None:
        self._laps.clear()
        self.lap("")

    def lap(self, phase: str) -> None:
        """Charge the time since the last lap to `phase`."""
        if self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._laps.append((phase, event))
        else:
            self._laps.append((phase, time.perf_counter()))

    def read(self) -> dict[str, float]:
        if self._on_gpu:
            self._laps[-1][1].synchronize()
        seconds: dict[str, float] = defaultdict(float)
        for (_, before), (phase, after) in pairwise(self._laps):
            seconds[phase] += before.elapsed_time(after) / 1000 if self._on_gpu else after - before
        return seconds
