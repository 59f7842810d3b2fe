"""Reasons to save and stop early. One rank's wish reaches the others with the step's statistics."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import psutil

from shardtrain.distributed import STOP_SIGNALS, recovery

ECHO_S = 2.0  # a terminal and a launcher may both pass on one Ctrl-C


class StopRequest:
    def __init__(self, time_limit_s: float | None) -> None:
        started = float(os.environ.get("SHARDTRAIN_LAUNCHED_AT") or psutil.Process().create_time())
        self._deadline = started + (time_limit_s or float("inf"))
        self._signalled_at: float | None = None
        self.is_relayed = False  # from a replica that goes at its own pace

    def __bool__(self) -> bool:
        return self.is_relayed or self._signalled_at is not None or time.time() > self._deadline

    @contextmanager
    def listening(self) -> Iterator[None]:
        previous = {number: signal.signal(number, self._on_signal) for number in STOP_SIGNALS}
        if recovery.was_asked_to_stop():
            self._signalled_at = time.monotonic()
        try:
            yield
        except Exception:
            if recovery.command_id():  # the ranks may start again, and must not die of a signal meanwhile
                previous |= dict.fromkeys((signal.SIGTERM, signal.SIGUSR1), recovery.remember_stop)
            raise
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        if self._signalled_at is None:
            self._signalled_at = time.monotonic()
            recovery.remember_stop()
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > ECHO_S:
            os._exit(128 + number)  # a second Ctrl-C means now
