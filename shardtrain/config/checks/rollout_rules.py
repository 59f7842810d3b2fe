"""Rules for the runs in which the model writes."""

from collections.abc import Iterator

from shardtrain.config.problems import Problem, nearest_multiples
from shardtrain.config.schema.data import DataConfig
from shardtrain.config.schema.recipe import BatchConfig, LoggingConfig
from shardtrain.config.schema.task import CAUSAL_LM, TaskConfig, default_task, task_spec


def rollout_problems(
    task: TaskConfig, data: DataConfig, batch: BatchConfig | None = None, logging: LoggingConfig | None = None
) -> Iterator[Problem]:
    if logging and logging.prompts:
        if task_spec(task.name or default_task(data.format)).head != CAUSAL_LM:
            yield Problem("logging.prompts", "only a causal language model can answer them. Remove them.")
        elif data.lacks_held_out:
            yield Problem(
                "logging.prompts", "are answered at each evaluation. Give data.eval or eval_fraction."
            )
    if task.rewards and data.factory:
        yield Problem("data.factory", "grpo reads its prompts from files. Give data.format: prompts.")
    if data.format != "prompts":
        return
    if data.collate:
        yield Problem("data.collate", "has no use for prompts, whose batches the model writes. Remove it.")
    if batch is None:
        return
    sizes = {f"batch.ramp.{n}.train_batch_size": stage.train_batch_size for n, stage in enumerate(batch.ramp)}
    for key, size in (sizes | {"batch.train_batch_size": batch.train_batch_size or 0}).items():
        if message := why_not_whole_groups(size, task.group_size):
            yield Problem(key, message)
    if batch.ramp and task.num_iterations > 1:
        yield Problem("batch.ramp", "cannot be combined with task.num_iterations. Remove one of the two.")


def why_not_whole_groups(size: int, group: int) -> str | None:
    if size % group == 0:
        return None
    nearest = nearest_multiples(size, group)
    return f"{size} completions are no whole groups of task.num_generations, which is {group}. Use {nearest}."
