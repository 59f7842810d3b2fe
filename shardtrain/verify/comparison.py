"""Runs a recipe's first steps on every backend, and tabulates the gaps to the plain loop."""

import json
import logging
import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import torch
from torch import nn

from shardtrain.backends.objective import compute_dtype
from shardtrain.backends.variants import BACKENDS, on_backend
from shardtrain.checkpoint.folder import locate_checkpoint
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.plan import Plan
from shardtrain.config.schema.recipe import LoggingConfig
from shardtrain.data.feed import BatchLayout, Feed
from shardtrain.data.sources import Data
from shardtrain.distributed.world import World
from shardtrain.terminal import log
from shardtrain.training.job import open_feed, open_task
from shardtrain.training.run import RunOptions, run_recipe
from shardtrain.verify.gaps import Gap
from shardtrain.verify.plain_loop import Step, Trajectory, train_plainly

LEAST_ALLOWED = 1e-4
LEAST_ALLOWED_FOR_DEMO = 0.03  # what a flipped sign in 0.1% of the weights comes to
INCONCLUSIVE = 0.5


class Reference:
    """The plain loop's result, and the gap that rounding explains."""

    def __init__(self, plan: Plan, steps: list[Step], total_steps: int | None, device: torch.device) -> None:
        dtype = compute_dtype(plan.recipe.backend.precision, device)
        blueprint = open_task(plan.recipe)[1]
        self._initial = {
            name: blueprint.read_weight(name).clone() for name, _ in blueprint.module.named_parameters()
        }
        self.notes = list(_notes_on_model(blueprint.module, plan))
        self._trajectory = train_plainly(plan, blueprint, steps, total_steps, device)

        blueprint = open_task(plan.recipe)[1]
        blueprint.read_weight = lambda name: _nudged(self._initial[name])
        rounded = self.gap(train_plainly(plan, blueprint, steps, total_steps, device, dtype))
        self.allowed = rounded.allowance(LEAST_ALLOWED_FOR_DEMO if plan.local_gradients else LEAST_ALLOWED)
        cause = (
            "fp32 rounding"
            if dtype == torch.float32
            else f"precision: computing in {str(dtype).removeprefix('torch.')}"
        )
        self.notes.insert(
            0, f"The plain loop moves {rounded.movement:.1e} from itself through {cause} alone."
        )
        if self.allowed.movement > INCONCLUSIVE:
            advice = "fewer --steps or a larger eps" if dtype == torch.float32 else "backend.precision=fp32"
            self.notes.append(f"That is too much for this check to prove anything. Try {advice}.")

    def gap(self, run: Trajectory) -> Gap:
        return Gap.between(run, self._trajectory, self._initial)


def verify_backends(plan: Plan, world: World, steps: int | None, backends: list[str]) -> bool:
    with _quiet():
        data, _ = open_task(plan.recipe)
        feed, total_steps = open_feed(plan, data, world.rank, world.device)
        steps = min(filter(None, (steps or _enough_steps(plan), total_steps)))
        batches = _reference_batches(plan, data, feed, steps, world)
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
                gap = reference.gap(_read_run(folder))
                all_match &= (matches := gap.within(reference.allowed))
                row = (
                    f"{gap.loss:>10.1e}{gap.grad_norm:>11.1e}{gap.largest_weight:>12.1e}{gap.movement:>10.1e}"
                )
                _say(
                    world,
                    f"{label:<9}{row}{reference.allowed.movement:>10.1e}  {'ok' if matches else 'MISMATCH'}",
                )
    if reference is not None:
        legend = "movement: the distance from the plain loop's weights, as a share of how far they moved."
        _say(world, "\n".join(["", legend, *reference.notes, *([] if all_match else [_causes(plan)])]))
    return world.everyone.gather(all_match)[0]


def _enough_steps(plan: Plan) -> int:
    """Five, or enough for a preconditioner to take part."""
    options = plan.recipe.optimizer.options()
    return max(5, 2 + options.get("start_preconditioning_step", options.get("precondition_frequency", 0)))


def _reference_batches(plan: Plan, data: Data, feed: Feed, steps: int, world: World) -> list[Step]:
    """Dealt out afresh for one process, which checks the sharding too. Only a stream's must be collected."""
    recipe, replicas = plan.recipe, plan.replicas if plan.local_gradients else 1

    def draw(feed: Feed) -> list[list]:
        with closing(feed.train()) as batches:
            return [
                [micro for micro in batch.micro_batches if micro.samples] for batch in islice(batches, steps)
            ]

    if feed.steps_per_epoch is None:
        of_ranks, width = world.everyone.gather(draw(feed)), world.size // replicas
        return [
            [
                [micro for rank in step[first : first + width] for micro in rank]
                for first in range(0, world.size, width)
            ]
            for step in zip(*of_ranks, strict=True)
        ]
    layouts = [
        BatchLayout(plan.train_batch_size, plan.micro_batch_size, n, replicas, replicas)
        for n in range(replicas)
    ]
    feeds = [
        Feed(data, recipe.data, layout, seed=recipe.seed, device=world.device, epochs=recipe.train.epochs)
        for layout in layouts
    ]
    return list(zip(*map(draw, feeds), strict=True))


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


def _nudged(weight: torch.Tensor) -> torch.Tensor:
    """Moved by its last bit, after which every sum rounds differently, as it does in another order."""
    upwards = torch.rand(weight.shape, generator=torch.Generator().manual_seed(0)) < 0.5
    return weight.nextafter(torch.where(upwards, 2.0, 0.0) * weight)


def _notes_on_model(model: nn.Module, plan: Plan) -> Iterator[str]:
    same = f"All runs here use micro-batches of {plan.micro_batch_size}; another size gives other weights."
    rates = [getattr(m, key, 0) for m in model.modules() for key in ("dropout", "attention_dropout")]
    rates += [m.p for m in model.modules() if isinstance(m, nn.modules.dropout._DropoutNd)]
    if any(isinstance(rate, float) and rate > 0 for rate in rates):
        yield f"The model has dropout, whose masks are drawn for each micro-batch. {same}"
    if any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules()):
        yield f"The model has BatchNorm, which normalises each micro-batch by itself. {same}"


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
