"""Runs a recipe's first steps on every backend, and tabulates the gaps to the plain loop."""

import json
import math
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path

from shardtrain.backends.frozen_weights import CannotHoldFourBits
from shardtrain.backends.variants import on_backend
from shardtrain.checkpoint.export.contents import as_quantized, stored_tensors
from shardtrain.checkpoint.folder import locate_checkpoint
from shardtrain.checkpoint.format import BUFFER, ORIGIN
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.config.plan import Plan
from shardtrain.config.problems import counted, listed
from shardtrain.config.schema.backend import BACKENDS
from shardtrain.config.schema.optimizer import DeMoConfig
from shardtrain.config.schema.recipe import LoggingConfig
from shardtrain.data.sources import Data
from shardtrain.distributed.world import World
from shardtrain.errors import UserError
from shardtrain.extras import install_command
from shardtrain.storage import is_url
from shardtrain.terminal import quietly
from shardtrain.training.inputs import open_feed, open_task
from shardtrain.training.lifecycle import RunOptions, run_recipe
from shardtrain.training.micro_batch import settle_micro_batch
from shardtrain.verify.export import Reloaded, reload_export
from shardtrain.verify.plain_loop import Trajectory
from shardtrain.verify.reference import Gap, Reference, reference_batches
from shardtrain.verify.rollouts import read_draws
from shardtrain.verify.room import free_the_device

HELD_OUT = 64  # samples


class Verdict(StrEnum):
    OK = "ok"
    MISMATCH = "MISMATCH"
    INCONCLUSIVE = "inconclusive"  # within what is allowed, but so would a wrong result be
    NOT_CHECKED = "not checked"


@dataclass(frozen=True)
class BackendCheck:
    verdict: Verdict
    gap: Gap | None = None
    allowed: Gap | None = None
    reason: str = ""  # why there is no gap, or what to know beside it


_TOO_LARGE = BackendCheck(Verdict.NOT_CHECKED, reason="by the estimate, it does not fit on these GPUs.")


def settled(plan: Plan, world: World) -> tuple[Plan, Data]:
    """With the micro-batch and the dropout that every backend is then to use."""
    plan.require_stated_replicas()
    with quietly():
        return settle_micro_batch(plan, *open_task(plan.recipe), world)


class Comparison:
    """A recipe's first steps in the plain loop, to hold real runs against. All ranks make the same calls."""

    def __init__(self, plan: Plan, world: World, steps: int | None, data: Data | None = None) -> None:
        """`data` comes with a plan that is `settled` already."""
        self._world, given, spikes = world, plan.recipe.sync, plan.recipe.train.skip_spikes
        plan, data = settled(plan, world) if data is None else (plan, data)
        with quietly():
            feed, total_steps = open_feed(plan, data, world.rank, world.device)
            steps = min(filter(None, (steps or _enough_steps(plan), total_steps)))
            self._plan = plan = _with_two_syncs(plan, steps)
            batches = reference_batches(plan, data.with_held_out_limit(HELD_OUT), feed, steps, world)
            self._reference = Reference(plan, batches, total_steps, world.device) if world.is_first else None
        self.steps = len(batches.steps)
        passes = (micro for step in batches.steps for replica in step for micro in replica)
        self._sample = next((micro.data for micro in passes), None)
        self.reloaded: Reloaded | None = None  # on the first rank, once a check has loaded its export
        self._eval_every = self.steps if batches.held_out else None
        self.notes = self._reference.notes if self._reference else []
        if data.eval is not None and not batches.held_out:
            self.notes.append("The held-out data is a stream, so the held-out loss is not compared.")
        if (every := plan.recipe.sync.every) != given.every:
            self.notes.append(f"To check the outer step too, these runs sync every {counted(every, 'step')}.")
        if spikes and not plan.recipe.train.skip_spikes:
            self.notes.append("Under sync, these steps run without train.skip_spikes.")
        if isinstance(plan.recipe.optimizer, DeMoConfig):
            self.notes.append(
                "DeMo steps by a sign, so a weight whose true gradient is zero, such as a key's bias,\n"
                "follows rounding noise: it may be 2 × lr apart for each step. Only the movement is judged."
            )
        if plan.recipe.backend.splits_weights:
            self.notes.append("Only fsdp splits tensors and experts. The other backends keep them whole.")
        train = plan.recipe.train
        steering = {"train.ema": train.ema, "train.best": train.best, "callbacks": plan.recipe.callbacks}
        if left_out := [key for key, value in steering.items() if value]:
            self.notes.append(f"These steps run without {listed(left_out, 'and')}.")

    def check(self, *backends: str, with_export: bool = False) -> BackendCheck:
        """Train on a backend. Several share the steps, and each resumes the one before."""
        if any(BACKENDS[label][0] == "deepspeed" for label in backends) and find_spec("deepspeed") is None:
            return BackendCheck(Verdict.NOT_CHECKED, reason=install_command("deepspeed"))
        with _scratch_folder(self._plan, self._world) as folder, quietly():
            for leg, label in enumerate(backends, 1):
                last_step = self.steps * leg // len(backends)
                options = RunOptions(stop_after=last_step, held_out_limit=HELD_OUT, is_settled=True)
                plan = _scratch_run(on_backend(self._plan, label), folder, self._eval_every)
                free_the_device()
                try:
                    run_recipe(plan, self._world, options)
                except CannotHoldFourBits:
                    return BackendCheck(Verdict.NOT_CHECKED, reason="it cannot hold 4-bit weights.")
            finding = _judge(self._reference, _read_run(folder)) if self._reference else None
            if with_export and self._reference and self._sample is not None:
                self.reloaded = reload_export(
                    self._plan.recipe, locate_checkpoint(folder), self._sample, folder
                )
        first_ranks = self._world.everyone.gather(finding)[0]
        assert first_ranks is not None
        return first_ranks


def verify_backends(
    plan: Plan,
    world: World,
    steps: int | None,
    backends: list[str],
    too_large: Collection[str] = (),
    data: Data | None = None,
) -> bool:
    """Prints the table, and runs all backends but the `too_large`. Returns False on a mismatch."""
    comparison = Comparison(plan, world, steps, data)
    _say(world, f"{comparison.steps} steps on {plan.ranks}, beside a plain loop on one rank, in fp32.\n")
    _say(world, "backend        loss  grad norm  held-out   buffers  any weight  movement   allowed")
    mismatch = False
    for label in backends:
        finding = (
            _TOO_LARGE if label in too_large else comparison.check(label, with_export=not comparison.reloaded)
        )
        mismatch |= finding.verdict is Verdict.MISMATCH
        _say(world, f"{label:<9}{_row(finding)}")
    legend = "movement: the distance from the plain loop's weights, as a share of how far they moved."
    _say(world, "\n".join(["", legend, *comparison.notes, *([_causes(plan)] if mismatch else [])]))
    if reloaded := comparison.reloaded:
        _say(world, f"\nexport: {reloaded.in_words}")
    return not mismatch and world.everyone.gather(not reloaded or reloaded.is_sound)[0]


def _judge(reference: Reference, run: Trajectory) -> BackendCheck:
    if reference.is_fp16 and not all(map(math.isfinite, run.grad_norms)):
        return BackendCheck(
            Verdict.NOT_CHECKED, reason="it skipped a step that overflowed. Lower backend.loss_scale."
        )
    if reference.draws_differently:
        return BackendCheck(
            Verdict.NOT_CHECKED, reason="the CPU draws other masks. Set the model's dropout to 0."
        )
    flips = reference.flips_in(run)
    gap, faults = reference.gap(run), [flip for flip in flips if flip > reference.near_tie]
    note = (
        f"rounding flipped {counted(len(flips), 'draw')}, so it is held to its own completions."
        if flips
        else ""
    )
    if faults:
        note = f"the plain loop would not have made {counted(len(faults), 'draw')}, even with rounding."
    if faults or not gap.within(reference.allowed):
        return BackendCheck(Verdict.MISMATCH, gap, reference.allowed, note)
    return BackendCheck(
        Verdict.OK if reference.is_conclusive else Verdict.INCONCLUSIVE, gap, reference.allowed, note
    )


def _row(finding: BackendCheck) -> str:
    gap, allowed = finding.gap, finding.allowed
    if gap is None or allowed is None:
        return f"{finding.verdict}; {finding.reason}"
    verdict = "; ".join(filter(None, [finding.verdict, finding.reason]))
    texts = ("-" if cell is None else f"{cell:.1e}" for cell in (*astuple(gap), allowed.movement))
    return "".join(map(str.rjust, texts, (10, 11, 10, 10, 12, 10, 10))) + f"  {verdict}"


def _enough_steps(plan: Plan) -> int:
    """Five, or enough for a preconditioner to take part."""
    options = plan.recipe.optimizer.options()
    first = options.get("start_preconditioning_step", options.get("precondition_frequency", 0))
    return max(5, 2 + first) if isinstance(first, int) else 5


def _with_two_syncs(plan: Plan, steps: int) -> Plan:
    """The second one is the first to use the outer momentum, and the residual."""
    if (sync := plan.recipe.sync).name is None:
        return plan
    plan = plan.with_keys("train", skip_spikes=None)  # simulated replicas step together
    return plan.with_keys("sync", every=min(sync.every, max(1, steps // 2)))


def _scratch_run(plan: Plan, folder: Path, eval_every: int | None) -> Plan:
    off = dict.fromkeys(("checkpoint_every", "checkpoint_every_s", "time_limit_s", "ema", "best"))
    train = plan.recipe.train.model_copy(update=off | {"eval_every": eval_every})
    logging = LoggingConfig(completions=2**31)  # all of them
    changes = {"output_dir": str(folder), "train": train, "logging": logging, "callbacks": []}
    return replace(plan, recipe=plan.recipe.model_copy(update=changes))


def _read_run(folder: Path) -> Trajectory:
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_bytes().splitlines()]
    losses, norms, evaluations = (
        [
            math.nan if line[key] is None or "skipped_replicas" in line else line[key]
            for line in lines
            if key in line and "passed_over" not in line
        ]
        for key in ("loss", "grad_norm", "eval_loss")
    )
    checkpoint = Checkpoint(locate_checkpoint(folder))
    model, quantized = checkpoint.manifest.model, checkpoint.manifest.values[ORIGIN].get("quantized", {})
    stored = as_quantized(stored_tensors(model, checkpoint.read_range, {}), quantized)
    weights = {name: stored[name].whole() for name in model.shapes}
    return Trajectory(
        losses,
        norms,
        weights,
        checkpoint.read_tensors(BUFFER),
        evaluations[-1] if evaluations else None,
        read_draws(folder),
    )


def _causes(plan: Plan) -> str:
    causes = "a model or loss that keeps state between calls, or draws from a random generator of its own"
    if plan.dims.ranks_per_sample > 1 or plan.dims.ep > 1:
        causes = f"dropout, whose masks change with a split, a token routed by a near tie, or {causes}"
    if hasattr(plan.recipe.optimizer, "needs"):
        causes = f"an optimizer that needs more than optimizer.needs says, or {causes}"
    return f"Rounding does not explain a MISMATCH. Look for {causes}."


@contextmanager
def _scratch_folder(plan: Plan, world: World) -> Iterator[Path]:
    if plan.ranks.nodes > 1 and is_url(plan.recipe.output_dir):
        raise UserError(
            "verify on several nodes needs a folder that they share. Name one with output_dir=PATH."
        )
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


def _say(world: World, text: str) -> None:
    if world.is_first:
        print(text, flush=True)
