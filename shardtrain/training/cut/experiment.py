"""An experiment on users' code: is the loss of some samples together the sum of their losses apart?"""

import contextlib
import copy
import fcntl
import gc
import math
import multiprocessing
import os
import pickle
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

from shardtrain.data.sources import Data
from shardtrain.models.blueprint import Blueprint
from shardtrain.tasks.base import Task
from shardtrain.tasks.whole_batch import WholeBatchTask
from shardtrain.training.cut.watch import DRAWS, generator_states

SAMPLES = 8
MOST_PARAMETERS = 500_000_000
PATIENCE_S = 30.0

Result = TypeVar("Result")


def why_the_cut_matters(blueprint: Blueprint, task: Task, data: Data) -> set[str] | None:
    """None if it cannot be told. It runs on the CPU in a forked process, so that it leaves no trace."""
    if isinstance(data.train, IterableDataset):  # reading it might use it up
        return None
    if sum(shape.numel() for shape in blueprint.shapes.values()) > MOST_PARAMETERS:
        return None
    return in_a_fork(_causes, blueprint, task, data)


def in_a_fork(function: Callable[..., Result], *arguments: Any) -> Result | None:
    """None if it fails, or takes too long."""
    context = multiprocessing.get_context("fork")
    answer, answering = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(answering, function, arguments))
    gc.disable()  # in the child, freeing something that owns threads, such as a process group, would crash
    child.start()
    gc.enable()
    answering.close()
    try:
        return answer.recv() if answer.poll(PATIENCE_S) else None
    except EOFError:
        return None
    finally:
        child.kill()
        child.join()


def _answer(answering: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    torch.set_num_threads(1)  # the parent's threads did not come along
    dist.GroupMember.WORLD = None  # and its connections are not ours to use
    with contextlib.suppress(Exception):  # real passes will say what is wrong
        _let_go_of_descriptors(but=answering.fileno())
        answering.send_bytes(pickle.dumps(function(*arguments)))  # `send` would share a tensor, not copy it
    os._exit(0)


def _let_go_of_descriptors(but: int) -> None:
    """A fork shares the place in each open file, and pipes, sockets and locks. Files can still be read."""
    paths = {file.fd: Path(file.path) for file in psutil.Process().open_files()}
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(entry.name) for entry in Path("/dev/fd").iterdir()} - {but}:
        if descriptor in paths and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY:
            with paths[descriptor].open("rb", buffering=0) as own:
                own.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
                os.dup2(own.fileno(), descriptor)
        else:
            os.dup2(nothing, descriptor)


@torch.no_grad()
def _causes(blueprint: Blueprint, task: Task, data: Data) -> set[str] | None:
    blueprint.fill(blueprint.module.parameters(), cpu := torch.device("cpu"))
    samples = [data.train[index] for index in range(min(SAMPLES, len(data.train)))]

    def total(some: list[object]) -> float:
        batch = task.to_device(data.collate(copy.deepcopy(some)), cpu)
        if isinstance(task, WholeBatchTask):  # its samples are meant to meet, but only once they are rows
            rows = task.encode(batch, len(some))
            return sum(tensor.abs().sum().item() for tensor in rows if tensor.is_floating_point())
        return task.loss(batch, len(some)).total.item()

    half, generators = len(samples) // 2, generator_states(cpu)
    together, apart = total(samples), total(samples[:half]) + total(samples[half:])
    if generator_states(cpu) != generators:  # maybe in the collate function, which no pass would show
        return {DRAWS}
    if not math.isfinite(together):
        return None
    if math.isclose(together, apart, rel_tol=1e-5, abs_tol=1e-6):
        return set()
    return {"a sample's loss depends on the others in its micro-batch, or on earlier passes"}
