"""Evaluating saved weights on a recipe's held-out data, as its run would."""

from dataclasses import replace
from pathlib import Path

from shardtrain.checkpoint.saved import SavedWeights, open_saved
from shardtrain.config.plan import Plan
from shardtrain.data.sources import Data
from shardtrain.distributed.world import World
from shardtrain.errors import UserError
from shardtrain.reporting.metrics import Metrics
from shardtrain.tasks.on_policy import OnPolicy
from shardtrain.training.evaluation import evaluate
from shardtrain.training.init_from.loading import load_weights
from shardtrain.training.init_from.start import PastStart
from shardtrain.training.inputs import open_task
from shardtrain.training.job import build_job
from shardtrain.training.lifecycle import LayoutChooser
from shardtrain.training.memory_advice import advise_on_memory
from shardtrain.training.micro_batch import settle_micro_batch
from shardtrain.training.probes import probe_model


def evaluate_saved(plan: Plan, world: World, path: Path, chooser: LayoutChooser | None = None) -> Metrics:
    """A line of metrics.jsonl, on every rank. Only the data's cache is written to."""
    saved = open_saved(path, world.everyone)
    model = plan.recipe.model
    if model.lora and not saved.adapters:  # or switching the adapters off would not give the first weights
        model = model.model_copy(update={"lora": None, "freeze": []})
        plan = replace(plan, recipe=plan.recipe.model_copy(update={"model": model}))
    with advise_on_memory(plan):
        data, blueprint = open_task(plan.recipe, start=PastStart(model, world.everyone))
        if data.eval is None:
            raise UserError("data: there is nothing held out to evaluate on. Give data.eval=FILES.")
        _require_same_classes(data, saved)
        plan, data = settle_micro_batch(plan, data, blueprint, world)
        plan = chooser.choose(plan, data, None) if chooser else plan
        blueprint = load_weights(blueprint, saved, model, world.everyone).blueprint
        job = build_job(plan, world, data, blueprint)
        probe_model(job)
        if isinstance(task := job.backend.objective.task, OnPolicy):  # for rewards that follow the step
            task.trainer_state.global_step, task.trainer_state.max_steps = saved.step or 0, job.steps
        with world.expect_progress(plan.recipe.backend.timeout_s):
            return {"step": saved.step} | evaluate(job)


def _require_same_classes(data: Data, saved: SavedWeights) -> None:
    if not data.classes or not (file := saved.assets / "classes.txt").exists():
        return
    if (text := file.read_text(encoding="utf-8")) != "\n".join(data.classes) + "\n":
        raise UserError(
            f"{saved.path} tells the classes {', '.join(text.splitlines()):.200} apart, and the recipe's are "
            f"{', '.join(data.classes):.200}. Keep the data.train that it had, and change only data.eval."
        )
