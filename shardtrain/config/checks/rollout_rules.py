"""Rules for the runs in which the model writes."""

from collections.abc import Iterator, Mapping

from shardtrain.config.problems import Problem, listed
from shardtrain.config.schema.base import Section
from shardtrain.config.schema.data import DataConfig
from shardtrain.config.schema.recipe import BatchConfig, LoggingConfig
from shardtrain.config.schema.task import CAUSAL_LM, TaskConfig, default_task, task_spec


def rollout_problems(sections: Mapping[str, Section]) -> Iterator[Problem]:
    task, data, batch, logging = (sections.get(name) for name in ("task", "data", "batch", "logging"))
    if not (isinstance(task, TaskConfig) and isinstance(data, DataConfig)):
        return
    if isinstance(logging, LoggingConfig) and getattr(logging, "prompts", None):
        if task_spec(task.name or default_task(data.format)).head != CAUSAL_LM:
            yield Problem("logging.prompts", "only a causal language model can answer them. Remove them.")
        elif data.format and not (data.eval or data.eval_fraction):
            yield Problem(
                "logging.prompts", "are answered at each evaluation. Give data.eval or eval_fraction."
            )
    if task.rewards and data.factory:
        yield Problem("data.factory", "grpo reads its prompts from files. Give data.format: prompts.")
    if data.format != "prompts":
        return
    if data.collate:
        yield Problem("data.collate", "has no use for prompts, whose batches the model writes. Remove it.")
    if not isinstance(batch, BatchConfig):
        return
    sizes = {f"batch.ramp.{n}.train_batch_size": stage.train_batch_size for n, stage in enumerate(batch.ramp)}
    for key, size in (sizes | {"batch.train_batch_size": batch.train_batch_size or 0}).items():
        if message := why_not_whole_groups(size, task.group_size):
            yield Problem(key, message)
    if batch.ramp and task.num_iterations > 1:
        yield Problem("batch.ramp", "cannot be combined with task.num_iterations. Remove one of the two.")


def why_not_whole_groups(size: int, group: int) -> str | None:
    if not (spare := size % group):
        return None
    nearest = listed(each for each in (size - spare, size - spare + group) if each)
    return f"{size} completions are no whole groups of task.num_generations, which is {group}. Use {nearest}."
