"""What DiLoCo asks of the rest of a recipe."""

from collections.abc import Iterator, Mapping

from shardtrain.config.problems import Problem, warning
from shardtrain.config.schema.base import Section
from shardtrain.config.schema.optimizer import DeMoConfig
from shardtrain.config.schema.recipe import TrainConfig
from shardtrain.config.schema.sync import SyncConfig


def sync_problems(sections: Mapping[str, Section]) -> Iterator[Problem]:
    sync, train = sections.get("sync"), sections.get("train")
    if not isinstance(sync, SyncConfig) or sync.name is None:
        return
    if isinstance(sections.get("optimizer"), DeMoConfig):
        message = "diloco and optimizer.name: demo are two ways for replicas to agree. Keep one of the two."
        yield Problem("sync.name", message)
    if not isinstance(train, TrainConfig):
        return
    advice = f"Use a multiple of sync.every, which is {sync.every}."
    evaluates_between = train.eval_every and train.eval_every % sync.every
    if evaluates_between and train.best and train.best.patience:
        message = "evaluations between two syncs see the same weights. Make train.eval_every a multiple of"
        yield Problem("train.best.patience", f"{message} sync.every, which is {sync.every}.")
    elif evaluates_between:
        message = "replicas wait for each other at an evaluation, which sees the weights of the last sync."
        yield warning("train.eval_every", f"{message} {advice}")
    if train.checkpoint_every and train.checkpoint_every % sync.every:
        message = "between syncs, replicas wait for each other at a checkpoint, and each saves its weights."
        yield warning("train.checkpoint_every", f"{message} {advice}")
