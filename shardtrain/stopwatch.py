"""Where a step's time goes."""

import time
from collections import defaultdict
from itertools import pairwise
from typing import Any

import torch


class Stopwatch:
    """On a GPU a lap is an event in the stream, and timing never makes the host wait.

    The host runs ahead of the GPU there, so a step's update is read with the next step's passes.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._laps: list[tuple[str | None, Any]] = []
        self._finished = 0  # laps that are known to be over
        self.lap(None)

    def lap(self, phase: str | None, awaited: bool = False) -> None:
        """Charge the time since the last lap to `phase`. `awaited`: the host is about to wait for the GPU."""
        if self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._laps.append((phase, event))
        else:
            self._laps.append((phase, time.perf_counter()))
        if awaited or not self._on_gpu:
            self._finished = len(self._laps)

    def read(self) -> dict[str, float]:
        """The seconds of each phase since the last reading."""
        seconds: dict[str, float] = defaultdict(float)
        for (_, before), (phase, after) in pairwise(self._laps[: self._finished]):
            if phase is not None:
                seconds[phase] += before.elapsed_time(after) / 1000 if self._on_gpu else after - before
        del self._laps[: max(0, self._finished - 1)]
        self._finished = min(1, self._finished)
        return seconds
