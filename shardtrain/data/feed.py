"""Each rank's micro-batches, step by step."""

import itertools
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch.utils.data import IterableDataset

from shardtrain.config.schema.data import DataConfig
from shardtrain.data.loading.loader import EVALUATION, Loader, Request
from shardtrain.data.loading.stream_reader import StreamReader
from shardtrain.data.loading.streams import Stream
from shardtrain.data.loading.user import warn_of_overrides
from shardtrain.data.loading.workers import Workers
from shardtrain.data.order.batches import BatchLayout, MicroBatch, PassRange, StepBatch
from shardtrain.data.order.ramp import RampedOrder
from shardtrain.data.order.steps import Order, OrderOrigin
from shardtrain.data.sources import Data

__all__ = ["BatchLayout", "Feed", "MicroBatch", "StepBatch"]


class Feed:
    """Deals `data` out to one rank. Over a stream, all ranks must advance their iterators together."""

    def __init__(
        self,
        data: Data,
        config: DataConfig,
        layout: BatchLayout,
        *,
        seed: int,
        device: torch.device,
        epochs: int | None,
    ) -> None:
        self._data, self._config, self._layout, self._epochs = data, config, layout, epochs
        self._on_gpu = torch.device(device).type == "cuda"
        loader_of = partial(Loader, config=config, seed=seed, pin=self._on_gpu, draws=data.draws)
        self._train = loader_of(data.train, data.collate)
        self._eval = loader_of(data.eval, data.eval_collate or data.collate)
        self.order: RampedOrder | None = None
        if not isinstance(data.train, IterableDataset):
            self._order_of = partial(
                Order, data.train, seed=seed, shuffle=config.shuffle, drop_last=config.drop_last
            )
            self.order = self._order_from(OrderOrigin())
        self._begun: Generator[StepBatch, None, None] | None = None
        for split, loader in data.loaders.items():
            warn_of_overrides(split, loader, config, layout.micro_batch_size)

    @property
    def steps_per_epoch(self) -> int | None:
        """None for a stream."""
        return self.order.steps_per_epoch if self.order else None

    def resume(self, step: int, position: dict[str, Any], batch_size: int) -> None:
        """Find the place at which `step`, of `batch_size`, left off, so that a refusal comes at once."""
        if self.order:
            before = self._order_of(batch_size, origin=OrderOrigin.from_stored(position))
            is_same = batch_size == self._layout.train_batch_size
            origin = before.origin if is_same else before.origin_after(step)
            self.order = self._order_from(before.end_of(step) if self._layout.ramp.sizes else origin)
        else:
            self._begun = self.train(step, position)

    def train(
        self, after_step: int = 0, position: dict[str, Any] | None = None
    ) -> Generator[StepBatch, None, None]:
        """The steps after `after_step`, which left this `position`. Closing it ends the workers."""
        if begun := self._begun:
            self._begun = None
            return begun
        workers = self._workers("train", self._data.train)
        if self.order:
            return self._steps(self.order, after_step, workers)
        stream = Stream(self._train, workers, self._layout, self._data.first_epoch)
        return stream.train(self._epochs, position, after_step)

    def evaluation(self) -> Iterator[MicroBatch]:
        """This rank's share of the held-out samples, in as many passes as on every other rank."""
        dataset = self._data.eval
        if dataset is None:
            return
        if isinstance(dataset, IterableDataset):
            yield from self._eval_stream.evaluation()
            return
        cuts, workers = replace(self._layout, parts=1).cuts(len(dataset)), self._workers("eval", dataset)
        requests = (Request(EVALUATION, list(range(cut.start, cut.stop))) for cut in cuts)
        for batch, cut in zip(self._eval.load(requests, workers, ahead=1), cuts, strict=True):
            yield MicroBatch(batch, cut.samples, cut.start)

    @cached_property
    def _eval_stream(self) -> Stream:
        one_pass_each = self._layout.micro_batch_size * self._layout.world_size
        layout = replace(self._layout, train_batch_size=one_pass_each, parts=1)
        return Stream(self._eval, self._workers("eval", self._data.eval), layout)

    def first_epoch(self) -> StreamReader:
        return Stream(self._train, self._workers("train", self._data.train), self._layout).reader(epoch=1)

    def _order_from(self, origin: OrderOrigin) -> RampedOrder:
        return RampedOrder(self._order_of, self._layout.ramp, self._layout.train_batch_size, origin)

    def _steps(
        self, orders: RampedOrder, after_step: int, workers: Workers
    ) -> Generator[StepBatch, None, None]:
        cuts_of = cache(self._layout.cuts)

        def plan() -> Iterator[tuple[int, Order, list[int], list[PassRange]]]:
            for step in itertools.count(after_step + 1):
                order = orders.at(step)
                if self._epochs is not None and order.epoch(step) > self._epochs:
                    return
                indices = order.indices(step)
                yield step, order, indices, cuts_of(len(indices))

        # Workers are sent their requests ahead of the step that uses the results.
        upcoming, current = itertools.tee(plan())
        requests = (
            Request(order.epoch(step), indices[cut.start : cut.stop])
            for step, order, indices, cuts in upcoming
            for cut in cuts
        )
        batches = self._train.load(requests, workers, ahead=len(cuts_of(self._layout.train_batch_size)))
        for step, order, _, cuts in current:
            micro_batches = [MicroBatch(next(batches), cut.samples, cut.start) for cut in cuts]
            yield StepBatch(micro_batches, order.epoch(step), order.samples_seen(step), order.origin.stored())

    def _workers(self, split: str, dataset: Any) -> Workers:
        theirs = self._data.loaders.get(split)
        if self._config.workers is not None:
            return Workers(self._config.workers, theirs)
        if theirs is not None:
            return Workers(theirs.num_workers, theirs)
        # A second worker would change the order of a stream, and with it the run, between CPU and GPU.
        on_gpu = 1 if isinstance(dataset, IterableDataset) else 2
        return Workers(on_gpu if self._on_gpu else 0)


def with_first_epoch(data: Data, config: DataConfig, seed: int, device: torch.device, ahead: int) -> Data:
    """A stream can then be looked into without being used up: the run goes on with the same reader."""
    if not isinstance(data.train, IterableDataset):
        return data
    feed = Feed(data, config, BatchLayout(ahead, 1, 0, 1), seed=seed, device=device, epochs=None)
    return replace(data, first_epoch=feed.first_epoch())
