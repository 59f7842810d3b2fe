"""A process's life as a rank."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from shardtrain.config.ranks import is_launched
from shardtrain.distributed.launcher_watch import follow_launcher
from shardtrain.distributed.recovery import Recoverable, Restart
from shardtrain.distributed.rendezvous import join_world
from shardtrain.distributed.watchdog import Watchdog
from shardtrain.distributed.world import World
from shardtrain.terminal import log

# Gloo's threads take the GIL to let go of a finished collective's tensors. One that is still waiting for it
# when the interpreter shuts down aborts the process, and they cannot be joined while an engine holds a group.
SETTLING_TIME_S = 0.1


@contextmanager
def rank_session(timeout_s: float, restart: Restart | None = None) -> Iterator[World]:
    """Join the job. An exception in the block, on any rank, ends all of them with one message.

    Given `restart`, one that is `Recoverable` starts them all again instead.
    """
    if is_launched():
        follow_launcher()
    world = join_world(timeout_s)
    if not world.is_first:
        log.setLevel(logging.ERROR)
    if is_launched():
        watchdog = Watchdog(world, timeout_s, restart)
        try:
            yield world
            watchdog.dismiss()
        except Exception as error:
            watchdog.fail(error)
        time.sleep(SETTLING_TIME_S)
    else:
        try:
            yield world
        except Recoverable as error:
            if restart is None:
                raise
            log.warning(error.announcement)
            restart(error.finding)
    dist.destroy_process_group()
