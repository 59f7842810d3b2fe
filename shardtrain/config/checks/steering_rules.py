"""Rules for the keys that steer a run."""

from collections.abc import Iterator, Mapping

from shardtrain.config.problems import Problem, warning
from shardtrain.config.schema.base import Section
from shardtrain.config.schema.data import DataConfig
from shardtrain.config.schema.recipe import BatchConfig, TrainConfig
from shardtrain.config.schema.steering import BestConfig
from shardtrain.metric_names import EMA_PREFIX, HELD_OUT


def steering_problems(sections: Mapping[str, Section]) -> Iterator[Problem]:
    train, batch, data = (sections.get(name) for name in ("train", "batch", "data"))
    if not isinstance(train, TrainConfig):
        return
    ramp_steps = sum(stage.steps for stage in batch.ramp) if isinstance(batch, BatchConfig) else 0
    if train.steps and ramp_steps >= train.steps:
        yield warning("batch.ramp", f"the run ends at step {train.steps}, before the full batch size.")
    for index, (first, last) in enumerate(train.skip_steps):
        if first > last:
            yield Problem(f"train.skip_steps.{index}", f"ends before it starts. Write [{last}, {first}].")
    if train.best is None:
        return
    yield from _best(train.best, train)
    if isinstance(data, DataConfig) and data.format and not (data.eval or data.eval_fraction):
        yield Problem("train.best", "there is no held-out data. Give data.eval or data.eval_fraction.")


def _best(best: BestConfig, train: TrainConfig) -> Iterator[Problem]:
    if not best.metric.startswith(HELD_OUT):
        yield Problem("train.best.metric", f"must be an evaluation's. Did you mean eval_{best.metric}?")
    elif best.metric.startswith(EMA_PREFIX) and train.ema is None:
        yield Problem("train.best.metric", "is one of the averaged weights. Set train.ema.")
    elif best.mode is None and not best.metric.endswith("loss"):
        yield Problem("train.best.mode", f"is missing. Say min or max, for the best {best.metric}.")
    if train.eval_every is None:
        yield warning("train.best", "the only evaluation is the one at the end. Set train.eval_every.")
