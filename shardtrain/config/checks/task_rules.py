"""Whether a task fits the recipe's data and model."""

from collections.abc import Iterator

from shardtrain.config.problems import Problem, listed
from shardtrain.config.schema.data import DataConfig
from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.task import TASKS, TaskConfig, default_task, task_spec

_BUILT_IN_MODELS = {"gpt": ("text", "chat", "tokens", "preferences", "prompts"), "convnet": ("images",)}


def task_problems(task: TaskConfig, model: ModelConfig, data: DataConfig) -> Iterator[Problem]:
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
