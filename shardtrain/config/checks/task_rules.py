"""Whether a task fits the recipe's data and model."""

from collections.abc import Iterator

from shardtrain.config.problems import Problem, listed
from shardtrain.config.schema.data import DataConfig
from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.task import FORMAT_TASKS, TaskConfig, default_task

_BUILT_IN_MODELS = {"gpt": ("text", "chat", "tokens", "preferences"), "convnet": ("images",)}


def task_problems(task: TaskConfig, model: ModelConfig, data: DataConfig) -> Iterator[Problem]:
    if task.name and data.format and task.name not in FORMAT_TASKS[data.format]:
        formats = listed(name for name, tasks in FORMAT_TASKS.items() if task.name in tasks)
        yield Problem("task.name", f"{task.name} trains on data.format {formats}, not {data.format}.")
    elif model.name and data.format and not data.collate and data.format not in _BUILT_IN_MODELS[model.name]:
        formats = listed(_BUILT_IN_MODELS[model.name])
        yield Problem("data.format", f"{model.name} trains on {formats}, not {data.format}.")
    elif model.name and task.name in ("masked_lm", "seq2seq", "contrastive"):
        yield Problem("task.name", f"{model.name} cannot learn {task.name}. Name a model in model.hf.")

    if task.name == "contrastive" and model.has_own_loss:
        if task.scale != TaskConfig().scale:
            yield Problem("task.scale", "has no effect on a loss of your own. Remove it.")
    elif task.name == "contrastive" and (data.factory or data.collate):
        message = "contrastive takes data.format pairs as it is. For other batches, give model.encode."
        yield Problem("data.collate" if data.collate else "data.factory", message)
    if task.z_loss and model.has_own_loss:
        yield Problem(
            "task.z_loss", "has no effect on a loss of your own. Add the term there, and remove this."
        )
    if data.negative_field and task.name != "contrastive":
        yield Problem("data.negative_field", "has an effect only with task.name: contrastive.")
    if data.add_bos is not None and task.name == "masked_lm":
        yield Problem(
            "data.add_bos", "has no effect on masked_lm, whose samples all get their special tokens."
        )
    if task.regression and data.format == "images":
        yield Problem(
            "task.regression", "the folders of `images` are classes. For numbers, give data.factory."
        )
    asked_for = task.name or ("dpo" if task.beta != TaskConfig().beta else None)
    if asked_for in ("dpo", "distill") and model.has_own_loss:
        yield Problem(
            "model.loss" if model.loss else "model.encode",
            f"would take the place of the loss of {asked_for}. Remove one of the two.",
        )
    if (task.name or default_task(data.format)) == "distill" and task.teacher is None:
        yield Problem("task.teacher", "is missing. Give the hub id or the folder of the model to learn from.")
