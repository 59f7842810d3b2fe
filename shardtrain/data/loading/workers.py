"""Loading processes that outlast a stop signal but not their rank."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from shardtrain.config.schema.data import DataConfig
from shardtrain.errors import ShardtrainError
from shardtrain.factories import blame
from shardtrain.forks import guard_forks

# A terminal or a scheduler sends these to every process of the job. The rank needs its workers until it has
# finished the step and saved.
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1} if hasattr(signal, "sigtimedwait") else set()


class WorkerJob:
    """What a worker runs. An error travels as a value, since a DataLoader would add a traceback to it."""

    dataset: Any
    config: DataConfig
    setup_error: ShardtrainError | None = None

    def blame(self) -> AbstractContextManager[None]:
        return blame("data.factory", self.config.factory) if self.config.factory else nullcontext()


@dataclass(frozen=True)
class Workers:
    count: int
    like: DataLoader[Any] | None = None
    """The user's DataLoader, whose settings for workers are kept."""

    def run(
        self, job: WorkerJob, requests: Iterable[Any] | None = None, *, ahead: int, pin: bool = False
    ) -> Iterator[Any]:
        """Yield `job[request]` for each request, or else iterate `job`, with `ahead` results under way."""
        like = DataLoader([]) if self.like is None else self.like  # type: ignore[arg-type]
        loader: DataLoader[Any] = DataLoader(
            job,  # type: ignore[arg-type]
            sampler=requests,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self.count,
            prefetch_factor=max(like.prefetch_factor or 2, -(-ahead // self.count)),
            pin_memory=pin,
            timeout=like.timeout,
            multiprocessing_context=like.multiprocessing_context,
            worker_init_fn=partial(_set_up, like.worker_init_fn),
            generator=torch.Generator(),  # or it would draw from the global one
        )
        guard_forks()
        # Workers inherit the mask, which covers them from their first instruction.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            results = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            for result in results:
                if isinstance(result, ShardtrainError):
                    raise result
                yield result
        finally:
            del results  # ends the workers, which a traceback's hold on this frame would keep alive


def _set_up(users_own: Callable[[int], None] | None, worker_id: int) -> None:
    if _STOP_SIGNALS:
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        threading.Thread(target=_end_with_rank, daemon=True).start()
    worker: Any = get_worker_info()
    job = worker.dataset
    # Users' code expects to find its own dataset here, to open a file or take a shard.
    object.__setattr__(worker, "dataset", job.dataset)
    if users_own:
        try:
            with job.blame():
                users_own(worker_id)
        except ShardtrainError as error:
            job.setup_error = error


def _end_with_rank() -> None:
    """Swallow stop signals, except the rank's own SIGTERM: that is how Python ends its children at exit."""
    parent, rank = os.getppid(), multiprocessing.parent_process()
    assert rank is not None
    while os.getppid() == parent:
        received = signal.sigtimedwait(_STOP_SIGNALS, 1.0)
        if received and (received.si_signo, received.si_pid) == (signal.SIGTERM, rank.pid):
            break
    os._exit(0)


def _unchanged(result: Any) -> Any:
    return result
