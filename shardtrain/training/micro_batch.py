"""Settling the micro-batches and dropout's masks so that the result follows from the recipe alone."""

import torch

from shardtrain.checkpoint.format import BATCH_CUT
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.plan import Plan
from shardtrain.config.schema.recipe import Recipe
from shardtrain.data.feed import with_first_epoch
from shardtrain.data.sources import Data
from shardtrain.distributed.world import World
from shardtrain.errors import UserError
from shardtrain.preflight.batch_invariance import (
    COMMUNICATES,
    WRITES_TO_BUFFERS,
    Invariance,
    try_together_and_apart,
)
from shardtrain.preflight.harness import agreed
from shardtrain.seeds import drawing_apart
from shardtrain.tasks import TASK_CLASSES
from shardtrain.terminal import log, quietly, warn_once
from shardtrain.weights.blueprint import Blueprint

_SPLITS = ("tensor_parallel", "context_parallel")  # under which a rank draws for its own part of a sample


def settle_micro_batch(
    plan: Plan, data: Data, blueprint: Blueprint, world: World, checkpoint: Checkpoint | None = None
) -> tuple[Plan, Data]:
    """Every rank must call it. A stream in the returned data may have been read ahead."""
    batch, stored = plan.recipe.batch, checkpoint and checkpoint.manifest.values.get(BATCH_CUT)
    is_stated, wanted = batch.stated_micro_batch is not None, batch.dropout_per
    if checkpoint and wanted is None:
        wanted = "sample" if stored and stored.get("per_sample") else "micro_batch"
    may_group = _leaves_grouping_open(plan.recipe, data)
    if may_group and checkpoint:
        may_group = False
        plan = plan.with_keys("batch", group_by_length=bool(stored and stored.get("by_length")))
    if world.is_first and plan.recipe.leaves_layout_open:  # sizing looks into it too
        data = _with_first_epoch(plan, data, world)
    if stored and stored["matters"] and wanted != "sample":
        if is_stated:
            return plan, data
        if plan.recipe.model.has_users_code and world.size > 1:  # the checkpoint may be of a single rank
            _, data = _found(plan, data, blueprint, world, is_needed=False)
        return _kept(plan, stored["micro_batch_size"]), data
    is_settled = is_stated and wanted != "sample" and plan.recipe.backend.name != "auto"
    if is_settled and not (may_group and plan.micro_batch_size < plan.train_batch_size):
        return plan, data

    finding, data = _found(plan, data, blueprint, world, is_needed=not is_settled)
    if may_group:
        plan = plan.with_keys("batch", group_by_length=not finding.problem)
    if finding.draws:
        plan = _unsplit(plan, refuses=finding.is_certain and (not is_stated or wanted == "sample"))

    if finding.problem and wanted == "sample":
        raise UserError(
            f"batch.dropout_per: `sample` cannot make this model's samples independent: {finding.problem}. "
            "Use micro_batch."
        )
    if is_stated and wanted != "sample":
        return plan, data
    if finding.problem or (finding.draws and wanted == "micro_batch"):
        cause = finding.problem or "dropout is drawn for each micro-batch"
        return (_kept(plan, stored["micro_batch_size"]) if stored else _from_the_recipe(plan, cause)), data
    return (plan.with_keys("batch", dropout_per="sample") if finding.draws else plan), data


def micro_batch_changes(plan: Plan, checkpoint: Checkpoint) -> dict[str, str]:
    """What a settled plan would do differently from the checkpoint's run."""
    if (stored := checkpoint.manifest.values.get(BATCH_CUT)) is None:
        return {}
    before, now = stored.get("per_sample", False), plan.recipe.batch.dropout_per == "sample"
    if before != now and (before or stored["matters"]):
        return {"batch.dropout_per": "micro_batch -> sample" if now else "sample -> micro_batch"}
    if stored["matters"] and stored["micro_batch_size"] != plan.micro_batch_size:
        change = f"{stored['micro_batch_size']} -> {plan.micro_batch_size}, and the result depends on it"
        return {"batch.micro_batch_size": change}
    grouped, groups = stored.get("by_length", False), bool(plan.recipe.batch.group_by_length)
    if stored["matters"] and grouped != groups:
        return {"batch.group_by_length": f"{grouped} -> {groups}, and the result depends on it"}
    return {}


def _leaves_grouping_open(recipe: Recipe, data: Data) -> bool:
    """Grouping by length takes rows that differ in it, and nothing that relies on their order in a step."""
    is_users = recipe.data.collate or recipe.model.has_own_loss
    is_excluded = is_users or recipe.data.pack or recipe.data.format == "prompts"
    can = data.ragged and not is_excluded and TASK_CLASSES[recipe.task_name].takes_any_order
    if recipe.batch.group_by_length and not can:
        raise UserError(
            "batch.group_by_length: is for the unpacked rows of a data.format, with no loss or collate "
            "function of your own, and no rollouts. Remove this key."
        )
    return can and recipe.batch.group_by_length is None


def _with_first_epoch(plan: Plan, data: Data, world: World) -> Data:
    with quietly(), drawing_apart(world.device, plan.recipe.seed, step=0):
        data = with_first_epoch(data, plan.recipe.data, plan.recipe.seed, world.device, plan.train_batch_size)
    warn_once.cache_clear()  # nobody has heard those
    return data


def _found(
    plan: Plan, data: Data, blueprint: Blueprint, world: World, is_needed: bool
) -> tuple[Invariance, Data]:
    """What the first rank's trial finds, on every rank."""
    finding = Invariance()
    if world.is_first:
        data = data if data.first_epoch else _with_first_epoch(plan, data, world)
        finding = _tried(plan, data, blueprint, world, is_needed)
    finding = agreed(finding, world.everyone)
    if finding.problem == COMMUNICATES and plan.recipe.batch.stated_micro_batch is None:
        raise UserError(
            f"model: {COMMUNICATES}, as SyncBatchNorm or a gathered loss does, so the result would depend on "
            "the ranks. Leave that out: the run averages losses and metrics itself, and model.batch_loss "
            "gets the whole batch. Or state batch.micro_batch_size to accept it."
        )
    return finding, data


def _tried(plan: Plan, data: Data, blueprint: Blueprint, world: World, is_needed: bool) -> Invariance:
    try:
        with quietly(), drawing_apart(world.device, plan.recipe.seed, step=0):
            return try_together_and_apart(plan.recipe, blueprint, data, world.device)
    except torch.OutOfMemoryError:
        if is_needed:
            raise
        return Invariance("there is no room to try it", is_certain=False)
    finally:
        warn_once.cache_clear()


def _from_the_recipe(plan: Plan, cause: str) -> Plan:
    """The micro-batch that one rank would take, or under DeMo and DiLoCo, one for each replica."""
    replicas, passes = plan.dims.dp_outer, plan.recipe.batch.grad_accum_steps or 1
    micro, takers = -(-plan.train_batch_size // (replicas * passes)), plan.batch.ranks // replicas
    if cause == WRITES_TO_BUFFERS and passes > 1 and takers > 1:
        raise UserError(
            f"batch.grad_accum_steps: {cause}, and each rank has its own, so the result would depend on the "
            "ranks. Remove it, or state batch.micro_batch_size to accept that."
        )
    said = f"batch.micro_batch_size: it is {micro} on any number of ranks, because {cause}."
    if passes < takers:
        even = -(-plan.train_batch_size // plan.batch.ranks)
        log.warning(
            f"{said} {plan.batch.ranks - passes * replicas} of {plan.batch.takers} will idle. "
            f"batch.micro_batch_size: {even} would use them all, and train another model."
        )
    elif micro != plan.micro_batch_size or plan.recipe.batch.micro_batch_size == "fit":
        log.info(said)
    return _pinned(plan, micro)


def _kept(plan: Plan, micro: int) -> Plan:
    if micro != plan.micro_batch_size:
        log.info(f"Keeping the checkpoint's micro_batch_size of {micro}, since the result depends on it.")
    return _pinned(plan, micro)


def _pinned(plan: Plan, micro: int) -> Plan:
    sizes = {"train_batch_size": plan.train_batch_size, "micro_batch_size": micro, "grad_accum_steps": None}
    return plan.with_keys("batch", **sizes, uneven=True)


def _unsplit(plan: Plan, refuses: bool) -> Plan:
    backend = plan.recipe.backend
    if refuses and (key := next((key for key in _SPLITS if getattr(backend, key) > 1), None)):
        raise UserError(
            f"backend.{key}: the model draws random numbers, as dropout does, and each rank would draw for "
            "its own part. Set the model's dropout to 0, or state batch.micro_batch_size to accept a result "
            "that depends on the split."
        )
    left_open = [key for key in _SPLITS if key not in backend.model_fields_set]
    return plan.with_keys("backend", **dict.fromkeys(left_open, 1)) if backend.name == "auto" else plan
