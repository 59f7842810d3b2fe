"""Preparing a corpus in pieces, each a cache entry, on every core of every node that shares the cache.

Nobody hands out the work. Each process goes through the pieces, and takes those whose lock it can get.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from shardtrain.config.schema.data import DataConfig
from shardtrain.data.preparing.cache import CacheEntry, Writer, cached, find, unless_taken
from shardtrain.data.preparing.cache_locks import PIECE
from shardtrain.data.preparing.progress import Advance, progress
from shardtrain.errors import RunError

MOST_WORKERS: ContextVar[int | None] = ContextVar("most_workers", default=None)

_LEAST_BYTES_PER_WORKER = 1 << 19
_POLL_S = 0.1


@dataclass(frozen=True)
class Piece:
    inputs: Any
    """JSON: everything that its entry depends on."""
    size: int
    """In bytes of its files. 0 for a dataset of the hub, which no worker reads."""
    build: Callable[[Writer, Advance], dict[str, Any]]


def prepared(
    config: DataConfig,
    kind: str,
    pieces: Sequence[Piece],
    action: str,
    load: Callable[[], Any] = lambda: None,
) -> list[CacheEntry]:
    """The pieces' entries. `load` makes ready what building them needs, once for all workers."""
    kind += PIECE
    entries = [find(config, kind, piece.inputs) for piece in pieces]
    missing = [piece for piece, entry in zip(pieces, entries, strict=True) if entry is None]
    if missing:
        load()
        total = sum(piece.size for piece in missing) if all(piece.size for piece in missing) else 0
        with progress(action, total, is_shown=os.environ.get("LOCAL_RANK", "0") == "0") as advance:
            work = _Work(config, kind, missing)
            for piece in work.share(advance):  # wait for those in other hands, or take them over
                with _counted(piece, advance) as own:
                    cached(config, kind, piece.inputs, partial(_build, piece, own))
    return [
        entry or cached(config, kind, piece.inputs, partial(_build, piece, lambda _: None))
        for piece, entry in zip(pieces, entries, strict=True)
    ]


def cores() -> int:
    """This process's share of the node."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return MOST_WORKERS.get() or max(1, usable // int(os.environ.get("LOCAL_WORLD_SIZE") or 1))


@dataclass
class _Work:
    config: DataConfig
    kind: str
    pieces: list[Piece]

    def share(self, advance: Advance) -> list[Piece]:
        """Build what no other process is building. Returns the rest."""
        left = [number for number, piece in enumerate(self.pieces) if piece.size]
        size = sum(piece.size for piece in self.pieces)
        workers = min(cores(), len(left), size // _LEAST_BYTES_PER_WORKER)
        with self._attempts(workers, advance) as attempt:
            # Where locks do not pass between nodes, a lock's file still shows that a piece has been begun.
            for begun_too in (False, True):
                left = [n for n, is_done in zip(left, attempt(left, begun_too), strict=True) if not is_done]
        return [self.pieces[number] for number in left] + [piece for piece in self.pieces if not piece.size]

    def attempt(self, number: int, begun_too: bool, advance: Advance) -> bool:
        piece = self.pieces[number]
        with _counted(piece, advance) as own:
            own.is_done = unless_taken(
                self.config, self.kind, piece.inputs, partial(_build, piece, own), begun_too
            )
        return own.is_done

    @contextmanager
    def _attempts(self, workers: int, advance: Advance) -> Iterator[Callable[[list[int], bool], list[bool]]]:
        if workers < 2 or multiprocessing.current_process().daemon:
            yield lambda numbers, begun_too: [self.attempt(n, begun_too, advance) for n in numbers]
            return
        # Forked, so that they need not import torch and load the tokenizer again.
        context = multiprocessing.get_context("fork")
        done, is_over = context.Value("q", 0), context.RawValue("b", False)

        def attempt(numbers: list[int], begun_too: bool) -> list[bool]:
            with _without_tokenizer_threads():
                futures = [pool.submit(_attempt, number, begun_too) for number in numbers]
            pending = set(futures)
            while pending:
                finished, pending = wait(pending, _POLL_S, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                with done.get_lock():
                    count, done.value = done.value, 0
                advance(count)
            return [future.result() for future in futures]

        pool = ProcessPoolExecutor(workers, context, _start_worker, (self, done, is_over))
        try:
            yield attempt
        except BrokenProcessPool:
            raise RunError(
                "A process that prepared data was killed, perhaps for want of memory. Finished pieces are "
                "kept: go on with `shardtrain prepare --workers N`, and a smaller N."
            ) from None
        finally:
            is_over.value = True
            pool.shutdown(cancel_futures=True)


def _build(piece: Piece, advance: Advance, writer: Writer) -> dict[str, Any]:
    return piece.build(writer, advance)


class _Counter:
    """A piece's progress, which comes to its size however its reader counts."""

    def __init__(self, size: int, advance: Advance) -> None:
        self.left, self.is_done, self._size, self._advance = size, True, size, advance

    def __call__(self, count: int) -> None:
        count = min(count, self.left) if self._size else count
        self.left -= count
        self._advance(count)


@contextmanager
def _counted(piece: Piece, advance: Advance) -> Iterator[_Counter]:
    yield (counter := _Counter(piece.size, advance))
    if counter.is_done and counter.left > 0:
        advance(counter.left)


@contextmanager
def _without_tokenizer_threads() -> Iterator[None]:
    """For processes that are forked in the block. The tokenizer's threads would not come along."""
    name = "TOKENIZERS_PARALLELISM"
    before, os.environ[name] = os.environ.get(name), "false"
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


_in_worker: tuple[_Work, Any, Any]


def _start_worker(work: _Work, done: Any, is_over: Any) -> None:
    global _in_worker
    _in_worker = work, done, is_over
    for number in (signal.SIGINT, signal.SIGUSR1):  # the parent gets these too, and says when to stop
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        threading.Event().wait(5 * _POLL_S)
    os._exit(1)


def _attempt(number: int, begun_too: bool) -> bool:
    work, done, is_over = _in_worker

    def advance(count: int) -> None:
        if is_over.value:
            raise RunError("Preparing was stopped.")
        with done.get_lock():
            done.value += count

    advance(0)
    return work.attempt(number, begun_too, advance)
