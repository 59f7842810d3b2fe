"""Users' code that holds up, stops or ruins the last replica."""

import os
import signal
import threading
import time
from collections import Counter
from pathlib import Path

import torch

from tests.support import tasks

calls = Counter()
LAST_RANK = (
    int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
)  # an optimizer is alone


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "one replica waited for the other"
        time.sleep(0.01)


def watchdog_rests():
    [thread] = (thread for thread in threading.enumerate() if thread.name == "watchdog")
    return thread._target.__self__._world.stall_timeout_s is None


class HoldUp:
    """Keeps the last rank in its first step until the first rank waits at a sync, with its watchdog off."""

    def __init__(self, every, then_signal=False):
        self.every, self.then_signal = every, then_signal

    def on_step(self, run):
        arrived = Path(f"{run.output_dir}-arrived")
        if run.rank == 0 and run.step == self.every - 1:
            threading.Thread(target=lambda: (wait_until(watchdog_rests), arrived.touch())).start()
        if LAST_RANK and run.step == 1:
            wait_until(arrived.exists)
            if self.then_signal:
                os.kill(os.getpid(), signal.SIGUSR1)


class Signal:
    """Signals the last rank alone. The first waits in that step until the news has come."""

    def on_step(self, run):
        if LAST_RANK and run.step == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        if run.rank == 0 and run.step == 3:
            wait_until(lambda: all(thread.name != "stop-relay" for thread in threading.enumerate()))


class Enough:
    def on_step(self, run):
        if LAST_RANK and run.step == 4:
            run.stop()


def full_rate(step, steps):
    return 1.0


def loss_with_metric(model, batch):
    total, count = tasks.token_loss(model, batch)
    return {"loss": (total, count), "doubled": (2 * total.detach(), count)}


class Ruined(torch.optim.AdamW):
    """Turns the last rank's weights and state into NaN in its step `at`, or with none, in every step."""

    def __init__(self, params, lr, case, at=None, everywhere=False):
        super().__init__(params, lr, weight_decay=0)
        self.ruins = lambda: (everywhere or LAST_RANK) and at in (None, calls[case])
        self.count = lambda: calls.update([case])
        if everywhere:  # the first rank's trial has been counting too
            del calls[case]

    @torch.no_grad()
    def step(self):
        super().step()
        self.count()
        for parameter, state in self.state.items() if self.ruins() else ():
            parameter.fill_(torch.nan)
            state["exp_avg"].fill_(torch.nan)
