"""An experiment on users' code: is the loss of some samples together the sum of their losses apart?"""

import contextlib
import copy
import math
import multiprocessing
import os
from itertools import islice
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

from shardtrain.data.sources import Data
from shardtrain.models.blueprint import Blueprint
from shardtrain.tasks.base import Task

SAMPLES = 8
MOST_PARAMETERS = 500_000_000
PATIENCE_S = 30.0


def samples_interact(blueprint: Blueprint, task: Task, data: Data) -> bool | None:
    """None if it cannot be told. It runs on the CPU in a forked process, so that it leaves no trace."""
    if sum(shape.numel() for shape in blueprint.shapes.values()) > MOST_PARAMETERS:
        return None
    context = multiprocessing.get_context("fork")
    answer, answering = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(answering, blueprint, task, data))
    child.start()
    answering.close()
    try:
        return answer.recv() if answer.poll(PATIENCE_S) else None
    except EOFError:
        return None
    finally:
        child.kill()
        child.join()


def _answer(answering: Connection, blueprint: Blueprint, task: Task, data: Data) -> None:
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    torch.set_num_threads(1)  # the parent's threads did not come along
    dist.GroupMember.WORLD = None  # and its connections are not ours to use
    with contextlib.suppress(Exception):  # real passes will say what is wrong
        answering.send(_interact(blueprint, task, data))
    os._exit(0)


@torch.no_grad()
def _interact(blueprint: Blueprint, task: Task, data: Data) -> bool:
    blueprint.fill(blueprint.module.parameters(), torch.device("cpu"))
    if isinstance(data.train, IterableDataset):
        samples = list(islice(data.train, SAMPLES))
    else:
        samples = [data.train[index] for index in range(min(SAMPLES, len(data.train)))]

    def total(some: list[object]) -> float:
        batch = task.to_device(data.collate(copy.deepcopy(some)), torch.device("cpu"))
        return task.loss(batch, len(some)).total.item()

    half = len(samples) // 2
    together, apart = total(samples), total(samples[:half]) + total(samples[half:])
    # What differs from one call to the next draws random numbers, and the first step will say so.
    return total(samples) == together and not math.isclose(together, apart, rel_tol=1e-5, abs_tol=1e-6)
