"""Calling users' code in a forked process, where it leaves no trace."""

import contextlib
import fcntl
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

from shardtrain.forks import guard_forks

PATIENCE_S = 30.0

Result = TypeVar("Result")


def in_a_fork(function: Callable[..., Result], *arguments: Any) -> Result | None:
    """None if it fails, or takes too long."""
    context = multiprocessing.get_context("fork")
    answer, answering = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(answering, function, arguments))
    guard_forks()
    child.start()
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
