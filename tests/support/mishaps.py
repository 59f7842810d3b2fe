"""What the tests of launching have a rank do."""

import atexit
import ctypes
import os
import resource
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from shardtrain.distributed import flight_recorder
from shardtrain.distributed.session import rank_session
from shardtrain.reporting import trackers
from tests.support.forked import command_line
from tests.support.tasks import token_loss


def endless_set_up():
    """A model factory."""
    Path(os.environ["SETTING_UP"], str(os.getpid())).touch()
    time.sleep(120)


def with_library(library, *arguments):
    ctypes.CDLL(library)  # from now on it answers to its soname
    command_line(*arguments)


def stall_as_on_a_gpu():
    """Collectives return at once, and healthy ranks wait later, in a line that shows no sign of it.

    Gloo plays NCCL's part in the timeouts, once the collective is under way.
    """
    flight_recorder.DUMP_TIME_S = 0.5
    with rank_session(timeout_s=60) as world:
        pair = dist.new_group([0, 1], timeout=world.collective_timeout)
        if world.rank < 2:
            dist.all_reduce(torch.ones(1), group=pair)  # so rank 2 has issued the fewest in all
            dist.all_reduce(torch.ones(1), group=pair)
        if world.rank != 1:
            dist.all_reduce(torch.ones(1), async_op=True)
        time.sleep(0.2)
        gloo = dist.group.WORLD._get_backend(world.device)
        flight_recorder.nccl_backends = lambda: [gloo]
        for timeout_s, expected in ((50, timedelta(seconds=50)), (None, world.collective_timeout)):
            world.stall_timeout_s = timeout_s
            while gloo.options._timeout != expected:
                time.sleep(0.05)
        flight_recorder.set_nccl_timeout = lambda timeout: None  # gloo would raise where NCCL dumps
        with world.expect_progress(1):
            stuck_here() if world.rank == 1 else time.sleep(120)


def stuck_here():
    time.sleep(120)


def print_open_files_limit():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, min(hard, 900)))
    with rank_session(timeout_s=60):
        print(resource.getrlimit(resource.RLIMIT_NOFILE))


def run_with_a_hung_tracker(*arguments):
    """Its library waits for it in an exit handler too, as wandb's does."""

    def hang(*_):
        atexit.register(time.sleep, 600)
        time.sleep(600)

    trackers._STARTERS["tensorboard"], trackers.CLOSE_TIMEOUT_S = hang, 0.5
    try:
        command_line(*arguments)
    finally:
        atexit._run_exitfuncs()  # a forked process would skip them


def paced_loss(model, batch):
    """Slow enough for a node to come or go between steps, until the file $HURRY exists."""
    if not Path(os.environ["HURRY"]).exists():
        time.sleep(0.5)
    return token_loss(model, batch)


def failing_loss(model, batch):
    raise ValueError("in every attempt")
