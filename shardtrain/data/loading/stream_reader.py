"""One rank's pass over an IterableDataset, the same each time that it is made."""

import io
import pickle
import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from shardtrain.config.schema.data import DataConfig
from shardtrain.data.loading.loader import EVALUATION, Loader
from shardtrain.data.loading.workers import WorkerJob, Workers
from shardtrain.data.samples import content_hash
from shardtrain.errors import ShardtrainError
from shardtrain.seeds import derive_seed, seed_host

SHUFFLE_BUFFER = 1000
_SAMPLES_PER_MESSAGE = 32


class StreamReader:
    """Reads one epoch. The stream keeps its own state of the global generators between reads."""

    def __init__(self, loader: Loader, workers: Workers, epoch: int, *, ahead: int) -> None:
        job = _Pass(loader.dataset, loader.config, loader.seed, epoch)
        self._random_state = _random_state()
        self.last_hash = 0
        """Of the sample that was taken last."""
        self._samples = _from_workers(job, workers, ahead) if workers.count else job.samples(worker=0)
        if loader.config.shuffle and epoch != EVALUATION:
            self._samples = _shuffled(self._samples, derive_seed(loader.seed, "buffer", epoch))

    def take(self, count: int) -> list[Any]:
        """The next `count` samples, or fewer at the end."""
        with self._own_randomness():
            samples = list(islice(self._samples, count))
        if samples:
            self.last_hash = content_hash(samples[-1])
        return samples

    def skip(self, count: int) -> None:
        with self._own_randomness():
            for last in deque(islice(self._samples, count), maxlen=1):
                self.last_hash = content_hash(last)

    def peek(self, count: int) -> list[Any]:
        with self._own_randomness():
            samples = list(islice(self._samples, count))
        self._samples = chain(samples, self._samples)
        return samples

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        # Between reads the model draws from the same generators, and differently on each rank.
        python, numpy, cpu = self._random_state
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        yield
        self._random_state = _random_state()


def splits_by_worker(loader: Loader, workers: Workers) -> bool:
    """Whether two workers that are seeded alike yield different samples."""
    job = _Pass(loader.dataset, loader.config, loader.seed, epoch=1, seed_workers_alike=True)
    messages = islice(replace(workers, count=2).run(job, ahead=1), 2)
    hashes = [content_hash(pickle.loads(message)) for message in messages]
    return len(set(hashes)) == len(hashes)


@dataclass
class _Pass(WorkerJob, IterableDataset[Any]):
    dataset: Any
    config: DataConfig
    seed: int
    epoch: int
    seed_workers_alike: bool = False

    def samples(self, worker: int) -> Iterator[Any]:
        seed_host(derive_seed(self.seed, "stream", self.epoch, 0 if self.seed_workers_alike else worker))
        with self.blame():
            if self.epoch != EVALUATION and hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(self.epoch - 1)
            yield from self.dataset

    def __iter__(self) -> Iterator[bytes | ShardtrainError]:
        """In a worker. Samples go by value: as shared tensors, each would hold a file descriptor open."""
        worker: Any = get_worker_info()
        samples = self.samples(worker.id)
        try:
            if self.setup_error:
                raise self.setup_error
            while some := list(islice(samples, _SAMPLES_PER_MESSAGE)):
                message = io.BytesIO()
                with self.blame():
                    _CompactPickler(message).dump(some)
                yield message.getvalue()
        except ShardtrainError as error:
            yield error


class _CompactPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A row of a large tensor would otherwise take the whole tensor along.
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            return value.detach().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _from_workers(job: _Pass, workers: Workers, ahead: int) -> Iterator[Any]:
    for message in workers.run(job, ahead=-(-ahead // _SAMPLES_PER_MESSAGE)):
        yield from pickle.loads(message)


def _shuffled(samples: Iterator[Any], seed: int) -> Iterator[Any]:
    generator = random.Random(seed)
    buffer = list(islice(samples, SHUFFLE_BUFFER))
    for incoming in samples:
        slot = generator.randrange(len(buffer))
        outgoing, buffer[slot] = buffer[slot], incoming
        yield outgoing
    generator.shuffle(buffer)
    yield from buffer


def _random_state() -> tuple[Any, Any, torch.Tensor]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()
