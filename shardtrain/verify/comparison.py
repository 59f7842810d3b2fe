"""Runs a recipe's first steps on every backend, and tabulates the gaps to the plain loop."""

import json
import logging
import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from shardtrain.backends.variants import BACKENDS, on_backend
from shardtrain.checkpoint.folder import locate_checkpoint
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.plan import Plan
from shardtrain.config.schema.recipe import LoggingConfig
from shardtrain.distributed.world import World
from shardtrain.terminal import log
from shardtrain.training.job import open_feed, open_task
from shardtrain.training.run import RunOptions, run_recipe
from shardtrain.verify.plain_loop import Trajectory
from shardtrain.verify.reference import Reference, reference_batches

MISMATCH = "MISMATCH"


def verify_backends(plan: Plan, world: World, steps: int | None, backends: list[str]) -> bool:
    with _quiet():
        data, _ = open_task(plan.recipe)
        feed, total_steps = open_feed(plan, data, world.rank, world.device)
        steps = min(filter(None, (steps or _enough_steps(plan), total_steps)))
        batches = reference_batches(plan, data, feed, steps, world)
        reference = Reference(plan, batches, total_steps, world.device) if world.is_first else None
    _say(world, f"{len(batches)} steps on {plan.ranks}, beside a plain one-process loop in fp32.\n")
    _say(
        world, f"{'backend':<9}{'loss':>10}{'grad norm':>11}{'any weight':>12}{'movement':>10}{'allowed':>10}"
    )
    all_match = True
    for label in backends:
        if BACKENDS[label][0] == "deepspeed" and find_spec("deepspeed") is None:
            _say(world, f"{label:<9}not checked; pip install 'shardtrain[deepspeed]'")
            continue
        with _scratch_folder(plan, world) as folder, _quiet():
            run_recipe(_scratch_run(on_backend(plan, label), folder), world, RunOptions(stop_after=steps))
            if reference is not None:
                row = _row(reference, _read_run(folder))
                all_match &= not row.endswith(MISMATCH)
                _say(world, f"{label:<9}{row}")
    if reference is not None:
        legend = "movement: the distance from the plain loop's weights, as a share of how far they moved."
        _say(world, "\n".join(["", legend, *reference.notes, *([] if all_match else [_causes(plan)])]))
    return world.everyone.gather(all_match)[0]


def _row(reference: Reference, run: Trajectory) -> str:
    if reference.is_fp16 and not all(map(math.isfinite, run.grad_norms)):
        return "not checked; it skipped a step that overflowed. Lower backend.loss_scale."
    gap = reference.gap(run)
    verdict = (
        MISMATCH if not gap.within(reference.allowed) else "ok" if reference.is_conclusive else "inconclusive"
    )
    gaps = f"{gap.loss:>10.1e}{gap.grad_norm:>11.1e}{gap.largest_weight:>12.1e}{gap.movement:>10.1e}"
    return f"{gaps}{reference.allowed.movement:>10.1e}  {verdict}"


def _enough_steps(plan: Plan) -> int:
    """Five, or enough for a preconditioner to take part."""
    options = plan.recipe.optimizer.options()
    return max(5, 2 + options.get("start_preconditioning_step", options.get("precondition_frequency", 0)))


def _scratch_run(plan: Plan, folder: Path) -> Plan:
    quiet = {"eval_every": None, "checkpoint_every": None, "time_limit_s": None}
    train = plan.recipe.train.model_copy(update=quiet)
    changes = {"output_dir": str(folder), "train": train, "logging": LoggingConfig()}
    return replace(plan, recipe=plan.recipe.model_copy(update=changes))


def _read_run(folder: Path) -> Trajectory:
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_bytes().splitlines()]
    losses, norms = (
        [math.nan if line[key] is None else line[key] for line in lines if key in line]
        for key in ("loss", "grad_norm")
    )
    checkpoint = Checkpoint(locate_checkpoint(folder))
    return Trajectory(
        losses, norms, {name: checkpoint.read_weight(name) for name in checkpoint.manifest.model.shapes}
    )


def _causes(plan: Plan) -> str:
    causes = "a model or loss that keeps state between calls, or draws from a random generator of its own"
    if hasattr(plan.recipe.optimizer, "needs"):
        causes = f"an optimizer that needs more than optimizer.needs says, or {causes}"
    return f"Rounding does not explain a MISMATCH. Look for {causes}."


@contextmanager
def _scratch_folder(plan: Plan, world: World) -> Iterator[Path]:
    name = None
    if world.is_first:
        shared = Path(plan.recipe.output_dir).absolute().parent if plan.ranks.nodes > 1 else None
        if shared is not None:
            shared.mkdir(parents=True, exist_ok=True)
        name = tempfile.mkdtemp(prefix="shardtrain-verify-", dir=shared)
    try:
        yield Path(world.everyone.gather(name)[0] or "")
    finally:
        if name is not None:
            shutil.rmtree(name, ignore_errors=True)


@contextmanager
def _quiet() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def _say(world: World, text: str) -> None:
    if world.is_first:
        print(text, flush=True)
