"""Batches of completions that are yet to be sampled."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import Any

from shardtrain.config.checks.rollout_rules import why_not_whole_groups
from shardtrain.config.schema.data import DataConfig
from shardtrain.config.schema.recipe import TrainConfig
from shardtrain.data.feed import BatchLayout, Feed, MicroBatch, Saved, StepBatch
from shardtrain.data.formats.prompts import PromptFormat
from shardtrain.data.sources import Data
from shardtrain.errors import UserError


def feed_for(data: Data, config: DataConfig, layout: BatchLayout, **options: Any) -> Feed:
    return (GroupedFeed if isinstance(data.files_format, PromptFormat) else Feed)(
        data, config, layout, **options
    )


class GroupedFeed(Feed):
    """A sample is a completion, so each prompt is there once for each of its group.

    An inner feed deals whole batches of prompts, one for each round of `num_iterations` steps.
    """

    def __init__(self, data: Data, config: DataConfig, layout: BatchLayout, **options: Any) -> None:
        super().__init__(data, config, replace(layout, by_length=False), **options)
        assert data.files_format is not None
        task = data.files_format.purpose.task
        self._group, self._iterations = task.group_size, task.num_iterations
        sizes = (*layout.ramp.sizes, layout.train_batch_size)
        for size in sizes:
            if problem := why_not_whole_groups(size, self._group):
                raise UserError(f"batch.train_batch_size: {problem}")
            if layout.independent and size % (self._group * layout.parts):
                raise UserError(
                    f"batch.train_batch_size: under sync, each of the {layout.parts} replicas needs whole "
                    f"groups of task.num_generations. Use a multiple of {self._group * layout.parts}."
                )
        if self._iterations > 1 and any(len(source.weights) > 1 for source in config.mixture or ()):
            raise UserError(
                "data.mixture: weights cannot change by step beside task.num_iterations. Fix them."
            )
        *ramp, prompts = (size // self._group for size in sizes)
        whole = BatchLayout(prompts, max(sizes), 0, 1, ramp=replace(layout.ramp, sizes=tuple(ramp)))
        self._rounds = Feed(replace(data, collate=list), config, whole, **options)

    @property
    def steps_per_epoch(self) -> int | None:
        return (self._rounds.steps_per_epoch or 0) * self._iterations

    def resume(self, saved: Saved, *_: Any) -> None:
        """A round that is under way is dealt again."""
        size = max(1, saved.batch_size // self._group)
        self._rounds.resume(replace(saved, step=saved.step // self._iterations, batch_size=size))

    def last_step(self, train: TrainConfig) -> int | None:
        rounds = self._rounds.last_step(train)
        return train.steps or (rounds or 0) * self._iterations

    def train(self, after_step: int = 0, *_: Any, **__: Any) -> Generator[StepBatch, None, None]:
        finished, taken = divmod(after_step, self._iterations)
        with closing(self._rounds.train(finished)) as rounds:
            for batch in rounds:
                prompts = [prompt for prompt in batch.micro_batches[0].data for _ in range(self._group)]
                passes = [
                    MicroBatch(self._data.collate(prompts[cut.start : cut.stop]), cut.samples, cut.start)
                    for cut in self._layout.cuts(len(prompts))
                ]
                for _iteration in range(taken, self._iterations):
                    yield replace(batch, micro_batches=passes, samples_seen=batch.samples_seen * self._group)
                taken = 0
