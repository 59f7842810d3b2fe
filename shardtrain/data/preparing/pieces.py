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

import numpy as np

from shardtrain.config.problems import counted
from shardtrain.config.schema.data import DataConfig
from shardtrain.data.preparing.bucket_cache import BucketCache, Build
from shardtrain.data.preparing.cache import CacheEntry, Writer, cached, find, unless_taken
from shardtrain.data.preparing.cache_locks import PIECE
from shardtrain.data.preparing.progress import Advance, progress
from shardtrain.errors import RunError
from shardtrain.forks import guard_forks
from shardtrain.terminal import format_bytes

MOST_WORKERS: ContextVar[int | None] = ContextVar("most_workers", default=None)

_LEAST_BYTES_PER_WORKER = 1 << 19
_POLL_S = 0.1


@dataclass(frozen=True)
class Piece:
    inputs: Any
    """JSON: everything that its entry depends on."""
    size: int
    """In bytes of its files. 0 where that is not known, as for a dataset of the hub."""
    build: Callable[[Writer, Advance], dict[str, Any]]


@dataclass(frozen=True)
class FolderCache:
    """As `BucketCache`, on a disk."""

    config: DataConfig
    kind: str

    def find_all(self, inputs: Sequence[Any]) -> list[CacheEntry | None]:
        return [find(self.config, self.kind, each) for each in inputs]

    def unless_taken(self, inputs: Any, build: Build, begun_too: bool) -> bool:
        return unless_taken(self.config, self.kind, inputs, build, begun_too)

    def finish(self, inputs: Any, build: Build) -> None:
        cached(self.config, self.kind, inputs, build)


def prepared(
    config: DataConfig,
    kind: str,
    pieces: Sequence[Piece],
    action: str,
    load: Callable[[], Any] = lambda: None,
) -> list[CacheEntry]:
    """The pieces' entries. `load` makes ready what building them needs, once for all workers."""
    is_far = config.caches_in_bucket and kind == "text"
    cache = BucketCache(config, kind + PIECE) if is_far else FolderCache(config, kind + PIECE)
    while True:
        entries = cache.find_all([piece.inputs for piece in pieces])
        if not (missing := [piece for piece, entry in zip(pieces, entries, strict=True) if entry is None]):
            return [entry for entry in entries if entry]
        load()
        _Work(cache, missing).finish(action)


def cores() -> int:
    """This process's share of the node."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return MOST_WORKERS.get() or max(1, usable // int(os.environ.get("LOCAL_WORLD_SIZE") or 1))


class _Work:
    def __init__(self, cache: FolderCache | BucketCache, pieces: list[Piece]) -> None:
        self._cache, self._pieces = cache, pieces
        self._in_bytes = len(pieces) == 1 or all(piece.size for piece in pieces)

    def finish(self, action: str) -> None:
        left, size = list(range(len(self._pieces))), sum(piece.size for piece in self._pieces)
        workers = min(cores(), len(left), size // _LEAST_BYTES_PER_WORKER if self._in_bytes else len(left))
        total, words = (size, format_bytes) if self._in_bytes else (len(left), partial(counted, noun="piece"))
        with progress(action, total, words, is_shown=os.environ.get("LOCAL_RANK", "0") == "0") as advance:
            with self._attempts(workers, advance) as attempt:
                # Where locks do not pass between nodes, a lock's file still shows that a piece is begun.
                for begun_too in (False, True):
                    left = [
                        n for n, is_done in zip(left, attempt(left, begun_too), strict=True) if not is_done
                    ]
            for number in left:  # wait for those in other hands, or take them over
                self.attempt(number, None, advance)

    def attempt(self, number: int, begun_too: bool | None, advance: Advance) -> bool:
        """Returns whether the piece is finished. Without `begun_too` it is, whoever has it in hand."""
        piece = self._pieces[number]
        left = piece.size if self._in_bytes else 1

        def own(count: int) -> None:
            """It comes to the piece's size, however its reader counts."""
            nonlocal left
            count = 0 if not self._in_bytes else min(count, left) if piece.size else count
            left -= count
            advance(count)

        def build(writer: Writer) -> dict[str, Any]:
            return piece.build(writer, own)

        if begun_too is None:
            self._cache.finish(piece.inputs, build)
        elif not self._cache.unless_taken(piece.inputs, build, begun_too):
            return False
        advance(max(0, left))
        return True

    @contextmanager
    def _attempts(self, workers: int, advance: Advance) -> Iterator[Callable[[list[int], bool], list[bool]]]:
        if workers < 2 or multiprocessing.current_process().daemon:
            yield lambda numbers, begun_too: [self.attempt(n, begun_too, advance) for n in numbers]
            return
        # Forked, so that they need not import torch and load the tokenizer again.
        context = multiprocessing.get_context("fork")
        guard_forks()
        # A count for each piece needs no lock, which a killed worker would never give back.
        done, is_over = context.RawArray("q", len(self._pieces)), context.RawValue("b", False)
        shown = 0

        def attempt(numbers: list[int], begun_too: bool) -> list[bool]:
            nonlocal shown
            with _without_tokenizer_threads():
                futures = [pool.submit(_attempt, number, begun_too) for number in numbers]
            pending = set(futures)
            while pending:
                finished, pending = wait(pending, _POLL_S, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                count = int(np.frombuffer(done, np.int64).sum())
                advance(count - shown)
                shown = count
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
        done[number] += count

    advance(0)
    return work.attempt(number, begun_too, advance)
