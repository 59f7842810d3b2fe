"""One rank's pass over an IterableDataset, the same each time that it is made."""

import io
import pickle
import random
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from shardtrain.config.schema.data import DataConfig
from shardtrain.data.loading.loader import EVALUATION, Loader
from shardtrain.data.loading.stream_places import SAMPLES_PER_MESSAGE, Messages, Place, WorkerMessage
from shardtrain.data.loading.workers import WorkerJob, Workers
from shardtrain.data.samples import content_hash
from shardtrain.errors import ShardtrainError
from shardtrain.seeds import derive_seed, seed_host

SHUFFLE_BUFFER = 1000
_STATE_BYTES_PER_MESSAGE = 1 << 16  # a larger state is taken less often


class LostPlace(Exception):
    """A stream did not go on from its bookmark as it had from there."""


class StreamReader:
    """Reads one epoch. The stream keeps its own state of the global generators between reads."""

    def __init__(
        self, loader: Loader, workers: Workers, epoch: int, *, ahead: int, bookmark: Any = None
    ) -> None:
        """Raises `LostPlace` if the stream cannot go on from `bookmark`."""
        places = [Place(*place) for place in bookmark["places"]] if bookmark else []
        job = _Pass(loader.dataset, loader.config, loader.seed, epoch, places)
        self._random_state, self._workers = _random_state(), workers.count
        self.last_hash = 0
        """Of the sample that was taken last."""
        self._peeked: deque[Any] = deque()
        self._messages: Messages | None = None
        if workers.count or job.keeps_state:
            source = _from_workers(job, workers, ahead) if workers.count else job.messages(worker=0)
            self._messages = Messages(source, places or [Place()] * max(1, workers.count))
        self._keeps_state = job.keeps_state
        self._samples: Iterator[Any] = self._messages or job.samples(worker=0)
        self._shuffle: _Shuffle | None = None
        if loader.config.shuffle and epoch != EVALUATION:
            self._samples = self._shuffle = _Shuffle(self._samples, derive_seed(loader.seed, "buffer", epoch))
        if bookmark:
            self._go_to(bookmark)

    def take(self, count: int) -> list[Any]:
        """The next `count` samples, or fewer at the end."""
        with self._own_randomness():
            samples = list(self._next(count))
        if samples:
            self.last_hash = content_hash(samples[-1])
        return samples

    def skip(self, count: int) -> None:
        with self._own_randomness():
            for last in deque(self._next(count), maxlen=1):
                self.last_hash = content_hash(last)

    def peek(self, count: int) -> list[Any]:
        with self._own_randomness():
            self._peeked.extend(islice(self._samples, max(0, count - len(self._peeked))))
        return list(islice(self._peeked, count))

    def bookmark(self) -> dict[str, Any] | None:
        """For a stream that has `state_dict`: its state, and the samples that are read and not yet taken."""
        if not (self._keeps_state and self._messages):
            return None
        with self._own_randomness():
            upcoming = self._messages.upcoming()
        if upcoming is None:
            return None
        # The keys are part of the checkpoint format.
        return {
            "workers": self._workers,
            "places": [tuple(place) for place in self._messages.places()],
            "in_round": self._messages.in_round,
            "upcoming": content_hash(upcoming),
            "last_hash": self.last_hash,
            "peeked": list(self._peeked),
            "buffer": self._shuffle.buffer if self._shuffle else [],
            "shuffle": (self._shuffle.generator.getstate(), self._shuffle.phase) if self._shuffle else None,
        }

    def _go_to(self, bookmark: dict[str, Any]) -> None:
        if not (self._keeps_state and self._messages) or bookmark["workers"] != self._workers:
            raise LostPlace("it was saved with another number of workers, or no longer has state_dict")
        if bool(self._shuffle) != bool(bookmark["shuffle"]):
            raise LostPlace("data.shuffle has changed")
        with self._own_randomness():
            deque(islice(self._messages, bookmark["in_round"]), maxlen=0)
            if content_hash(self._messages.upcoming()) != bookmark["upcoming"]:
                raise LostPlace("after load_state_dict it does not give the samples that were to come")
        self.last_hash, self._peeked = bookmark["last_hash"], deque(bookmark["peeked"])
        if self._shuffle:
            state, self._shuffle.phase = bookmark["shuffle"]
            self._shuffle.generator.setstate(state)
            self._shuffle.buffer = bookmark["buffer"]

    def _next(self, count: int) -> Iterator[Any]:
        peeked = [self._peeked.popleft() for _ in range(min(count, len(self._peeked)))]
        return chain(peeked, islice(self._samples, count - len(peeked)))

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        # Between reads the model draws from the same generators, and differently on each rank.
        _set_random_state(self._random_state)
        yield
        self._random_state = _random_state()


def splits_by_worker(loader: Loader, workers: Workers) -> bool:
    """Whether two workers that are seeded alike yield different samples."""
    job = _Pass(loader.dataset, loader.config, loader.seed, epoch=1, seed_workers_alike=True)
    messages = islice(replace(workers, count=2).run(job, ahead=1), 2)
    hashes = [content_hash(pickle.loads(message).samples) for message in messages]
    return len(set(hashes)) == len(hashes)


@dataclass
class _Pass(WorkerJob, IterableDataset[Any]):
    dataset: Any
    config: DataConfig
    seed: int
    epoch: int
    places: Sequence[Place] = ()  # for each worker to start at
    seed_workers_alike: bool = False

    @property
    def keeps_state(self) -> bool:
        has_both = hasattr(self.dataset, "state_dict") and hasattr(self.dataset, "load_state_dict")
        return has_both and self.epoch != EVALUATION

    def samples(self, worker: int, state: Any = None) -> Iterator[Any]:
        seed_host(derive_seed(self.seed, "stream", self.epoch, 0 if self.seed_workers_alike else worker))
        with self.blame():
            if self.epoch != EVALUATION and hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(self.epoch - 1)
            if state is not None:
                self.dataset.load_state_dict(deepcopy(state[0]))
                _set_random_state(state[1])
            yield from self.dataset

    def messages(self, worker: int) -> Iterator[WorkerMessage]:
        start = self.places[worker] if self.places else Place()
        samples = islice(self.samples(worker, start.state), start.skip * SAMPLES_PER_MESSAGE, None)
        state, due = None, 0
        while some := list(islice(samples, SAMPLES_PER_MESSAGE)):
            yield WorkerMessage(worker, some, state)
            state, due = None, due - 1
            if self.keeps_state and due <= 0:
                with suppress(Exception):  # a resume then reads on from an earlier one
                    state = pickle.dumps((self.dataset.state_dict(), _random_state()))
                due = len(state or b"") // _STATE_BYTES_PER_MESSAGE

    def __iter__(self) -> Iterator[bytes | ShardtrainError]:
        """In a worker. Samples go by value: as shared tensors, each would hold a file descriptor open."""
        worker: Any = get_worker_info()
        try:
            if self.setup_error:
                raise self.setup_error
            for message in self.messages(worker.id):
                pickled = io.BytesIO()
                with self.blame():
                    _CompactPickler(pickled).dump(message)
                yield pickled.getvalue()
        except ShardtrainError as error:
            yield error


class _CompactPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A row of a large tensor would otherwise take the whole tensor along.
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            return value.detach().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _from_workers(job: _Pass, workers: Workers, ahead: int) -> Iterator[WorkerMessage]:
    for message in workers.run(job, ahead=-(-ahead // SAMPLES_PER_MESSAGE)):
        yield pickle.loads(message)


class _Shuffle(Iterator[Any]):
    """Each incoming sample takes the place of one in a buffer, which goes out."""

    def __init__(self, samples: Iterator[Any], seed: int) -> None:
        self._samples, self.generator = samples, random.Random(seed)
        self.buffer: list[Any] = []
        self.phase = "filling"

    def __next__(self) -> Any:
        if self.phase == "filling":
            self.buffer, self.phase = list(islice(self._samples, SHUFFLE_BUFFER)), "trading"
        if self.phase == "trading":
            for incoming in self._samples:
                slot = self.generator.randrange(len(self.buffer))
                outgoing, self.buffer[slot] = self.buffer[slot], incoming
                return outgoing
            self.generator.shuffle(self.buffer)
            self.phase = "emptying"
        if not self.buffer:
            raise StopIteration
        return self.buffer.pop(0)


def _random_state() -> tuple[Any, Any, torch.Tensor]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _set_random_state(state: tuple[Any, Any, torch.Tensor]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])
