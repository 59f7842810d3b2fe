"""Batches from token files in object storage, fetched ahead of their step.

Each sample is one request for exactly its bytes, so the order is that of a local run, and a rank reads only
what it trains on. A worker process makes the requests: in a thread, they would slow the rank's interpreter.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from shardtrain.config.schema.data import DEFAULT_SEQ_LEN, DataConfig
from shardtrain.data.loading.workers import WorkerJob, Workers
from shardtrain.errors import ShardtrainError
from shardtrain.storage.store import REQUESTS_AT_ONCE, concurrently

MOST_STEPS_AHEAD = 8  # what is fetched beyond a run's last step is wasted
_BYTES_PER_TOKEN = 16  # in a batch: an id and a target


@dataclass
class ReadAhead(WorkerJob):
    """Fetches several micro-batches at once, since a store is slow to answer each request."""

    dataset: Any
    config: DataConfig
    collated: Callable[..., Any]

    def load(
        self, requests: Iterable[Any], workers: Workers, passes_per_step: int, pin: bool
    ) -> Iterator[Any]:
        if (first := next(requests := iter(requests), None)) is None:
            return
        samples, count = len(first.indices), max(1, workers.count)
        pass_bytes = samples * (self.config.seq_len or DEFAULT_SEQ_LEN) * _BYTES_PER_TOKEN
        room = int(self.config.read_ahead) // pass_bytes
        at_once = -(-REQUESTS_AT_ONCE // samples)
        at_once = max(1, min(at_once, room // (2 * count + 1)))  # a worker has two in hand, and the rank one
        ahead = min(MOST_STEPS_AHEAD * passes_per_step, room - at_once) // at_once
        pending = chain([first], requests)
        groups = iter(lambda: list(islice(pending, at_once)), [])
        for batches in replace(workers, count=count).run(self, groups, ahead=ahead, pin=pin):
            yield from batches

    def __getitem__(self, requests: list[Any]) -> Any:
        try:
            indices = [index for request in requests for index in request.indices]
            samples = iter(concurrently(self.dataset.__getitem__, indices))
            return [self.collated(list(islice(samples, len(own))), epoch, own[0]) for epoch, own in requests]
        except ShardtrainError as error:
            return error
