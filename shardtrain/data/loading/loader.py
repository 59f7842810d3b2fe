"""Turning indices into collated batches, in this process or in workers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data._utils.pin_memory import pin_memory

from shardtrain.config.schema.data import DataConfig
from shardtrain.data.loading.read_ahead import ReadAhead
from shardtrain.data.loading.workers import WorkerJob, Workers
from shardtrain.data.samples import Collate
from shardtrain.errors import ShardtrainError
from shardtrain.factories import blame
from shardtrain.seeds import derive_seed, seed_host

EVALUATION = 0  # in place of an epoch, so that every evaluation is seeded alike


class BatchIndices(NamedTuple):
    epoch: int
    indices: list[int]


@dataclass
class Loader(WorkerJob):
    """Fetches and collates the samples of one split.

    Users' code may draw random numbers, so it is seeded by what it works on, not by where or when it runs.
    """

    dataset: Any
    collate: Collate
    config: DataConfig
    seed: int
    pin: bool
    draws: bool = False  # a built-in format's masks or augmentation

    def load(self, requests: Iterable[BatchIndices], workers: Workers, *, ahead: int) -> Iterator[Any]:
        if self.config.streams_tokens and not self.draws:
            return ReadAhead(self.dataset, self.config, self.collated).load(
                requests, workers, ahead, self.pin
            )
        if workers.count:
            return workers.run(self, requests, ahead=ahead, pin=self.pin)
        return (self.pinned(self._batch(request)) for request in requests)

    def collated(self, samples: list[Any], *identity: int) -> Any:
        reference = self.config.collate or self.config.factory
        if reference is None:
            return self.collate(samples)
        seed_host(derive_seed(self.seed, "collate", *identity))
        with blame("data.collate" if self.config.collate else "data.factory", reference):
            return self.collate(samples)

    def pinned(self, batch: Any) -> Any:
        return pin_memory(batch) if self.pin else batch

    def __getitem__(self, request: BatchIndices) -> Any:
        try:
            return self.setup_error or self._batch(request)
        except ShardtrainError as error:
            return error

    def _batch(self, request: BatchIndices) -> Any:
        epoch, indices = request
        if self.config.factory:
            with self.blame():
                samples = [seeded_sample(self.dataset, index, self.seed, epoch) for index in indices]
        elif self.draws:
            samples = [seeded_sample(self.dataset, index, self.seed, epoch) for index in indices]
        else:
            samples = [self.dataset[index] for index in indices]
        return self.collated(samples, epoch, indices[0])


def seeded_sample(dataset: Any, index: int, seed: int, epoch: int) -> Any:
    seed_host(derive_seed(seed, "sample", epoch, index))
    return dataset[index]
