"""What a task, the keys that steer a run, and DiLoCo ask of the rest of a recipe."""

from collections.abc import Iterator

from shardtrain.config.problems import Problem, listed, warning
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.config.schema.data import DataConfig
from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.optimizer import BaseOptimizerConfig, DeMoConfig
from shardtrain.config.schema.recipe import BatchConfig, TrainConfig
from shardtrain.config.schema.steering import BestConfig
from shardtrain.config.schema.sync import SyncConfig
from shardtrain.config.schema.task import TASKS, TaskConfig, default_task, task_spec
from shardtrain.config.splits import sequence_problems
from shardtrain.metric_names import EMA_PREFIX, HELD_OUT

_BUILT_IN_MODELS = {"gpt": ("text", "chat", "tokens", "preferences", "prompts"), "convnet": ("images",)}


def task_problems(
    task: TaskConfig, model: ModelConfig, data: DataConfig, backend: BackendConfig | None = None
) -> Iterator[Problem]:
    spec = task_spec(name := task.name or default_task(data.format))
    if data.format and data.format not in spec.formats:
        yield Problem("task.name", f"{name} trains on data.format {listed(spec.formats)}, not {data.format}.")
    elif model.name and data.format and not data.collate and data.format not in _BUILT_IN_MODELS[model.name]:
        formats = listed(_BUILT_IN_MODELS[model.name])
        yield Problem("data.format", f"{model.name} trains on {formats}, not {data.format}.")
    elif model.name and task.name and not spec.takes_built_in_models:
        yield Problem("task.name", f"{model.name} cannot learn {name}. Name a model in model.hf.")

    for key in DataConfig.model_fields:
        readers = [other for other in TASKS if key in TASKS[other].data_keys]
        if readers and name not in readers and getattr(data, key):
            yield Problem(f"data.{key}", f"has an effect only with task.name: {listed(readers)}.")
    is_asked_for = task.name or any(getattr(task, key) != getattr(TaskConfig(), key) for key in spec.keys)
    if spec.consults and is_asked_for and model.has_own_loss:  # which could not consult that model
        yield Problem(
            "model.loss" if model.loss else "model.encode",
            f"would take the place of the loss of {name}. Remove one of the two.",
        )
    yield from spec.rules(task, model, data)
    if backend:
        yield from sequence_problems(backend, model, name)


def steering_problems(
    train: TrainConfig, batch: BatchConfig | None = None, data: DataConfig | None = None
) -> Iterator[Problem]:
    ramp_steps = sum(stage.steps for stage in batch.ramp) if batch else 0
    if train.steps and ramp_steps >= train.steps:
        yield warning("batch.ramp", f"the run ends at step {train.steps}, before the full batch size.")
    for index, (first, last) in enumerate(train.skip_steps):
        if first > last:
            yield Problem(f"train.skip_steps.{index}", f"ends before it starts. Write [{last}, {first}].")
    if train.best is None:
        return
    yield from _best(train.best, train)
    if data and data.lacks_held_out:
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


def sync_problems(
    sync: SyncConfig, optimizer: BaseOptimizerConfig | None = None, train: TrainConfig | None = None
) -> Iterator[Problem]:
    if sync.name is None:
        return
    if isinstance(optimizer, DeMoConfig):
        message = "diloco and optimizer.name: demo are two ways for replicas to agree. Keep one of the two."
        yield Problem("sync.name", message)
    if train is None:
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
