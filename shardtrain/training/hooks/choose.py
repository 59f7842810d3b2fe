"""The hooks of a run: those that its recipe asks for, and the check that it does not end ruined."""

from contextlib import nullcontext

from shardtrain.config.schema.recipe import Recipe
from shardtrain.factories import load_factory
from shardtrain.tasks.on_policy import OnPolicy
from shardtrain.training.hooks.average import Average
from shardtrain.training.hooks.base import Hook
from shardtrain.training.hooks.best import Best
from shardtrain.training.hooks.callbacks import Callbacks
from shardtrain.training.hooks.completions import Completions, PendingRollouts
from shardtrain.training.hooks.ruin import RuinCheck
from shardtrain.training.run import Run
from shardtrain.update.users.solo import alone


def import_steering_code(recipe: Recipe) -> None:
    """Before the model is built, so that a wrong name costs no time."""
    for key, reference in recipe.steering_code().items():
        # The optimizer's package may take the default group as it is imported, and must not get the job's.
        with alone() if key.startswith("optimizer.") and ".schedules." not in key else nullcontext():
            load_factory(reference, key)


def choose_hooks(run: Run) -> list[Hook]:
    """In an order in which each sees the metrics that the earlier ones add."""
    recipe = run.job.plan.recipe
    hooks: list[Hook] = [RuinCheck(run)]
    if is_on_policy := isinstance(task := run.job.backend.objective.task, OnPolicy):
        hooks.append(PendingRollouts(run, task))
    if recipe.logging.prompts or (is_on_policy and recipe.logging.completions):
        hooks.append(Completions(run))
    if recipe.train.ema is not None:
        hooks.append(Average(run.job, recipe.train.ema))
    if recipe.callbacks:
        hooks.append(Callbacks(run, recipe.callbacks))
    if recipe.train.best is not None:
        hooks.append(Best(run, recipe.train.best))
    return hooks
