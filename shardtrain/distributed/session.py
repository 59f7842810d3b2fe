"""A process's life as a rank."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from shardtrain.distributed.rendezvous import is_launched, join_world
from shardtrain.distributed.watchdog import Watchdog
from shardtrain.distributed.world import World
from shardtrain.terminal import log


@contextmanager
def rank_session(timeout_s: float) -> Iterator[World]:
    """Join the job. An exception in the block, on any rank, ends all of them with one message."""
    world = join_world(timeout_s)
    if not world.is_first:
        log.setLevel(logging.ERROR)
    if is_launched():
        watchdog = Watchdog(world, timeout_s)
        try:
            yield world
            watchdog.dismiss()
        except Exception as error:
            watchdog.fail(error)
    else:
        yield world
    dist.destroy_process_group()
