"""Each rank's micro-batches, step by step."""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from math import ceil
from typing import Any

import torch
from torch.utils.data import IterableDataset

from shardtrain.config.schema.data import DataConfig
from shardtrain.config.schema.recipe import TrainConfig
from shardtrain.config.schema.schedule import share_of
from shardtrain.data.loading.loader import EVALUATION, BatchIndices, Loader
from shardtrain.data.loading.stream_reader import StreamReader
from shardtrain.data.loading.streams import Bookmarks, Stream
from shardtrain.data.loading.user import warn_of_overrides
from shardtrain.data.loading.workers import Workers
from shardtrain.data.order.batches import BatchLayout, MicroBatch, PassRange, StepBatch
from shardtrain.data.order.by_length import length_of, places_by_length
from shardtrain.data.order.mixture import Mixture, Stage
from shardtrain.data.order.position import MIXTURE, Saved, order_at, stored_mixture
from shardtrain.data.order.ramp import RampedOrder
from shardtrain.data.order.steps import Order, OrderOrigin
from shardtrain.data.sources import Data
from shardtrain.errors import UserError
from shardtrain.metric_names import SOURCES
from shardtrain.terminal import log

__all__ = ["BatchLayout", "Feed", "MicroBatch", "Saved", "StepBatch"]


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
        epochs: float | None,
    ) -> None:
        self._data, self._config, self._layout = data, config, layout
        self._epochs = None if epochs is None else ceil(epochs)
        self._on_gpu = torch.device(device).type == "cuda"
        loader_of = partial(Loader, config=config, seed=seed, pin=self._on_gpu, draws=data.draws)
        self._train = loader_of(data.train, data.collate)
        self._eval = loader_of(data.eval, data.eval_collate or data.collate)
        self.order: RampedOrder | None = None
        self._order_of = partial(Order, seed=seed, shuffle=config.shuffle, drop_last=config.drop_last)
        self._mixture = data.train if isinstance(data.train, Mixture) else None
        if not isinstance(data.train, IterableDataset):
            self._arrange(OrderOrigin(), 0, self._mixture.stages[0] if self._mixture else None)
        self._stream: Stream | None = None
        self._resumed_step, self._has_another_batch_size = 0, False
        self._begun: Generator[StepBatch, None, None] | None = None
        for split, loader in data.loaders.items():
            warn_of_overrides(split, loader, config, layout.micro_batch_size)

    @property
    def steps_per_epoch(self) -> int | None:
        """None for a stream."""
        return self.order.steps_per_epoch if self.order else None

    def resume(self, saved: Saved) -> None:
        """Go on from where a run left off."""
        step, self._resumed_step = saved.step, saved.step
        self._has_another_batch_size = saved.batch_size != self._layout.size_at(step)
        if not self.order:
            return
        sources, size = self._data.sources, len(self._data.train)
        before, stage = order_at(saved, sources, size, self._order_of)
        is_same = saved.batch_size == self._layout.train_batch_size and before.size == size
        origin = before.origin if is_same else before.origin_after(step)
        origin = before.end_of(step) if self._layout.ramp.sizes else origin
        if origin.place >= size:
            origin = origin._replace(epoch=origin.epoch + 1, place=0)
        if MIXTURE in saved.position and sources and not self._mixture:  # its one source keeps its position
            self._mixture = Mixture([self._data.train], [1.0], [sources[0].id])
        known = {cursor.source for cursor in stage.cursors} if stage else set()
        if self._mixture and (new := [source.name for source in sources if source.id not in known]):
            log.info(f"data: new to this run, and read from their start: {', '.join(new)}.")
        self._arrange(origin, step, stage)

    def find_place(self, step: int, position: dict[str, Any], bookmarks: Bookmarks) -> None:
        """A resumed stream does this before its first step, so that a refusal comes at once."""
        if not self.order:
            self._begun = self.train(step, position, bookmarks)

    def last_step(self, train: TrainConfig) -> int | None:
        """None for the epochs of a stream."""
        if train.epochs is not None:
            if self.order is None and train.epochs != self._epochs:
                raise UserError(
                    "train.epochs: a stream has no length to take a fraction of. Give train.steps."
                )
            return self._last_step_of(self.order, train.epochs) if self.order else None
        if (tokens := train.tokens) is None:
            return train.steps
        if not all(source.tokens for source in self._data.sources):
            raise UserError("train.tokens: this format's tokens are not counted. Give train.steps or epochs.")
        if self.order is None and self._has_another_batch_size:
            raise UserError(
                "train.tokens: cannot be counted in a stream whose batch size changes. Give steps."
            )
        return _first_step(lambda step: self._tokens_seen(step) >= tokens, self._resumed_step)

    def train(
        self, after_step: int = 0, position: dict[str, Any] | None = None, bookmarks: Bookmarks | None = None
    ) -> Generator[StepBatch, None, None]:
        """The steps after `after_step`, which left this `position`. Closing it ends the workers."""
        if begun := self._begun:
            self._begun = None
            return begun
        workers = self._workers("train", self._data.train)
        if self.order:
            return self._steps(self.order, after_step, workers)
        self._stream = Stream(self._train, workers, self._layout, self._data.first_epoch)
        return self._stream.train(self._epochs, position, after_step, bookmarks)

    def bookmark(self) -> Any:
        """Between two steps: what this rank must store for a stream to go on without being read again."""
        return self._stream.bookmark() if self._stream else None

    def evaluation(self) -> Iterator[MicroBatch]:
        """This rank's share of the held-out samples, in as many passes as on every other rank."""
        dataset = self._data.eval
        if dataset is None:
            return
        if isinstance(dataset, IterableDataset):
            yield from self._eval_stream.evaluation()
            return
        layout, workers = replace(self._layout, parts=1), self._workers("eval", dataset)
        spans = self._data.eval_spans.items()
        cuts = [(name, span.start, cut) for name, span in spans for cut in layout.cuts(len(span))]
        requests = (
            BatchIndices(EVALUATION, list(range(at + cut.start, at + cut.stop))) for _, at, cut in cuts
        )
        for batch, (name, first, cut) in zip(self._eval.load(requests, workers, ahead=1), cuts, strict=True):
            yield MicroBatch(batch, cut.samples, first + cut.start, held_out_set=name)

    @cached_property
    def _eval_stream(self) -> Stream:
        one_pass_each = self._layout.micro_batch_size * self._layout.world_size
        layout = replace(self._layout, train_batch_size=one_pass_each, parts=1)
        return Stream(self._eval, self._workers("eval", self._data.eval), layout)

    def first_epoch(self) -> StreamReader:
        return Stream(self._train, self._workers("train", self._data.train), self._layout).reader(epoch=1)

    def _arrange(self, origin: OrderOrigin, after_step: int, stage: Stage | None) -> None:
        """Set the order of the steps after `after_step`, at which a mixture is in `stage`."""

        def order_of(dataset: Any) -> RampedOrder:
            layout = self._layout
            return RampedOrder(partial(self._order_of, dataset), layout.ramp, layout.train_batch_size, origin)

        self.order = order = order_of(self._data.train)
        if self._mixture:
            sources = self._config.mixture or []
            steps = {after_step + 1} | {
                step for each in sources for step in each.weights if step > after_step
            }
            weights = {step: [each.weight_at(step) for each in sources] or [1.0] for step in steps}
            stage = stage or Stage(order.samples_seen(after_step), ())
            self._mixture = self._mixture.scheduled(stage, weights, lambda step: order.samples_seen(step - 1))
            self.order = order_of(self._mixture)

    def _last_step_of(self, order: RampedOrder, epochs: float) -> int:
        """A fraction is of the epoch's batches, as in transformers, with the short last one counted whole."""
        whole, size = int(epochs), self._layout.train_batch_size
        if epochs == whole:
            return order.last_step_of(whole)
        batches = share_of(order.steps_per_epoch, epochs) - whole * order.steps_per_epoch

        def is_reached(step: int) -> bool:
            end = order.position_after(step)
            return (end.epoch, end.place) >= (whole + 1, batches * size)

        return _first_step(is_reached, self._resumed_step)

    def _tokens_seen(self, step: int) -> float:
        """Where samples differ in length, each counts as its source's mean."""
        if self.order is None:  # a stream's short batches cannot be foreseen
            return self._layout.ramp.samples_until(step, self._layout.train_batch_size) * self._data.seq_len
        seen, sources = self.order.samples_seen(step), self._data.sources
        if not sources:
            return seen * self._data.seq_len
        lengths = [(source.tokens or 0) / source.samples for source in sources]
        if not self._mixture:
            return seen * lengths[0]
        tokens = sum(count * length for count, length in zip(self._mixture.taken(seen), lengths, strict=True))
        of_former_sources = seen - sum(self._mixture.taken(seen))
        return tokens + of_former_sources * self._data.seq_len

    def _with_mixture(self, batch: StepBatch) -> StepBatch:
        if not self._mixture:
            return batch
        metrics: dict[str, float] = {}
        for source, taken in zip(self._data.sources, self._mixture.taken(batch.samples_seen), strict=False):
            metrics[f"{SOURCES}{source.name}/epochs"] = taken / source.samples
            if source.tokens:
                metrics[f"{SOURCES}{source.name}/tokens"] = round(source.tokens * taken / source.samples)
        stored = stored_mixture(self._mixture.stage_before(batch.samples_seen), len(self._mixture))
        return replace(batch, position=batch.position | stored, metrics=metrics)

    def _steps(
        self, orders: RampedOrder, after_step: int, workers: Workers
    ) -> Generator[StepBatch, None, None]:
        cuts_of = cache(self._layout.cuts)

        def plan() -> Iterator[tuple[int, Order, list[int], list[int], list[PassRange]]]:
            for step in itertools.count(after_step + 1):
                order = orders.at(step)
                if self._epochs is not None and order.epoch(step) > self._epochs:
                    return
                indices = order.indices(step)
                places = self._places(indices)
                yield (
                    step,
                    order,
                    [indices[place] for place in places] or indices,
                    places,
                    cuts_of(len(indices)),
                )

        # Workers are sent their requests ahead of the step that uses the results.
        upcoming, current = itertools.tee(plan())
        requests = (
            BatchIndices(order.epoch(step), indices[cut.start : cut.stop])
            for step, order, indices, _, cuts in upcoming
            for cut in cuts
        )
        batches = self._train.load(requests, workers, ahead=len(cuts_of(self._layout.train_batch_size)))
        for step, order, _, places, cuts in current:
            micro_batches = [
                MicroBatch(next(batches), cut.samples, cut.start, tuple(places[cut.start : cut.stop]))
                for cut in cuts
            ]
            yield self._with_mixture(
                StepBatch(micro_batches, order.epoch(step), order.samples_seen(step), order.origin.stored())
            )

    def _places(self, indices: list[int]) -> list[int]:
        """Empty if a step's samples stay in their order."""
        if not self._layout.by_length or len(indices) <= self._layout.micro_batch_size:
            return []
        if self._config.streams_tokens:  # every rank would fetch every sample
            return []
        return places_by_length([length_of(self._data.train[index]) for index in indices], self._layout)

    def _workers(self, split: str, dataset: Any) -> Workers:
        theirs = self._data.loaders.get(split)
        if self._config.workers is not None:
            return Workers(self._config.workers, theirs)
        if theirs is not None:
            return Workers(theirs.num_workers, theirs)
        # A second worker would change the order of a stream, and with it the run, between CPU and GPU.
        on_gpu = 1 if isinstance(dataset, IterableDataset) else 2
        return Workers(on_gpu if self._on_gpu else int(self._data.has_images))


def _first_step(is_reached: Callable[[int], bool], after: int) -> int:
    """The first later step at which something holds that then goes on holding. `after`, if it did there."""
    if after and is_reached(after):
        return after
    span = 1
    while not is_reached(after + span):
        span *= 2
    return after + 1 + bisect_left(range(after + 1, after + span), True, key=is_reached)


def with_first_epoch(data: Data, config: DataConfig, seed: int, device: torch.device, ahead: int) -> Data:
    """A stream can then be looked into without being used up: the run goes on with the same reader."""
    if not isinstance(data.train, IterableDataset):
        return data
    feed = Feed(data, config, BatchLayout(ahead, 1, 0, 1), seed=seed, device=device, epochs=None)
    return replace(data, first_epoch=feed.first_epoch())
