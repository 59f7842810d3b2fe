"""Telling a run that ends ruined, with every number finite, from a sound one with a noisy loss.

No single loss can show that. Either a whole stretch of them is far worse than a guess, or the weights have
moved in a way that agrees with the loss.
"""

import math
import statistics
from typing import Any

import torch

from shardtrain.checkpoint.format import RUIN
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.snapshot import Snapshot
from shardtrain.data.feed import StepBatch
from shardtrain.training.health import Diverged
from shardtrain.training.hooks.base import Hook
from shardtrain.training.run import Run
from shardtrain.update.updater import Outcome

STRETCH = 20  # how many of the last losses are judged, or half of them in a short run
# Times the weights' first root mean square, or `USUAL_RMS` if that is more.
MOVED, GROWN, SWOLLEN, EXPLODED = 1.1, 3, 20, 1000
USUAL_RMS = 0.05
LEAST_CHOICES = 256  # with few classes, a run of confident mistakes may be noise


class RuinCheck(Hook):
    def __init__(self, run: Run) -> None:
        self._run, self._job = run, run.job
        # A policy's loss has any sign and size, however well it learns. Only its weights are judged.
        self._is_policy = bool(run.job.plan.recipe.task.rewards)
        run.checkpoints.folder.sound_step = 0
        self._shards = [shard for shard in run.job.shared_shards if shard.trainable]
        self._is_counted = self._norms().isfinite()  # a model may forbid something with a weight of -inf
        self._state: dict[str, Any] = {
            "data": run.job.data.fingerprint,
            "first_rms": self._rms(),
            "first_loss": None,
            "first_samples": 0,
            "losses": [],
            "good_step": 0,  # the last one that was saved before any sign of ruin
        }

    def load(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.manifest.values.get(RUIN, {})
        if saved.get("data") == self._state["data"]:  # other data has other losses
            self._state = saved | {"losses": list(saved["losses"])}
        else:
            self._state["good_step"] = checkpoint.manifest.progress.step
        self._run.checkpoints.folder.sound_step = self._state["good_step"]

    def after_step(self, batch: StepBatch, outcome: Outcome) -> None:
        if self._is_policy or outcome.skipped or not math.isfinite(outcome.loss) or not outcome.samples:
            return
        state = self._state
        if not state["first_loss"]:
            state["first_loss"], state["first_samples"] = outcome.loss, outcome.samples
        else:
            state["losses"] = [*state["losses"][1 - 2 * STRETCH :], outcome.loss]

    def save(self, snapshot: Snapshot) -> None:
        state = self._state
        is_well = self._growth() < SWOLLEN and all(loss <= self._far_above() for loss in state["losses"][-1:])
        if not self._judges_loss or self._agreed(is_well):
            state["good_step"] = self._run.checkpoints.folder.sound_step = self._run.progress.step
        snapshot.values[RUIN] = dict(state)

    def before_export(self) -> None:
        run = self._run
        growth, held_out = self._growth(), run.evaluation.get("eval_loss", 0.0) if run.is_evaluated else 0.0
        reason = self._reason(growth) if self._judges_loss else None
        if not math.isfinite(held_out) and growth >= SWOLLEN:
            reason = f"the held-out loss is not finite, and {_size_of(growth)}"
        if (reason := self._agreed(reason)) is None:
            run.checkpoints.folder.sound_step = None
            return
        raise Diverged(
            f"The run ended ruined: {reason}. Lower optimizer.lr, add a warm-up or set train.max_grad_norm, "
            "and start again with --resume never."
        )

    @property
    def _judges_loss(self) -> bool:
        """A loss of the user's own may rise as it should."""
        return not self._job.plan.recipe.model.has_own_loss

    def _reason(self, growth: float) -> str | None:
        first, losses = self._state["first_loss"], self._state["losses"]
        if growth >= (SWOLLEN if self._is_policy else EXPLODED):
            return _size_of(growth)
        if not losses or first < 0:
            return None
        stretch = losses[len(losses) // 2 :]
        typical, guess = statistics.median(stretch), self._loss_of_a_guess()
        course = f"the loss went from {first:.3g} to {typical:.3g}"
        if growth >= SWOLLEN and typical > 0.95 * first:
            return f"{course}, and {_size_of(growth)}"
        if guess is None:
            return None
        margin = 2 if len(stretch) >= 5 else 10
        if (lower_quartile := sorted(stretch)[len(stretch) // 4]) > margin * max(first, guess):
            return f"{course}, which is far worse than a guess"
        # A trained model can be wrecked, and still beat a guess. A random first batch is then the measure.
        job, first_samples = self._job, self._state["first_samples"]
        is_random = job.plan.recipe.data.shuffle and job.feed.order is not None and first_samples >= 4
        if is_random and growth >= GROWN and len(stretch) >= 5 and lower_quartile > first + 1:
            return f"{course}, and {_size_of(growth)}"
        has_moved = growth >= MOVED and not job.record.adapters
        if is_random and has_moved and len(stretch) >= 10 and min(stretch) > self._far_above():
            return f"{course}, and stayed there"
        return None

    def _far_above(self) -> float:
        return 1.5 * (self._state["first_loss"] or 0.0) + 1

    def _loss_of_a_guess(self) -> float | None:
        """An upper bound, for the tasks whose loss is a cross-entropy."""
        recipe, data = self._job.plan.recipe, self._job.data
        is_regression = recipe.task.regression or (data.files_format and data.files_format.regression)
        if recipe.task_name is None or is_regression:
            return None
        tokens = data.vocab_size or data.largest_token or 0
        return math.log(max(len(data.classes or ()), tokens, LEAST_CHOICES))

    def _growth(self) -> float:
        return self._rms() / max(self._state["first_rms"], USUAL_RMS)

    def _rms(self) -> float:
        """Of the trained weights. Replicas count each weight equally often, so the layout does not show."""
        sizes = torch.tensor([len(shard.weight) for shard in self._shards])
        squares = self._norms()[self._is_counted].square().sum()
        total, count = self._job.world.everyone.sum_(
            torch.stack([squares, sizes[self._is_counted].sum()])
        ).tolist()
        return math.sqrt(total / max(count, 1))

    def _norms(self) -> torch.Tensor:
        return torch.stack([shard.weight.norm() for shard in self._shards]).cpu().double()

    def _agreed(self, verdict: Any) -> Any:
        """Under DiLoCo, each replica has seen its own losses."""
        return self._job.world.everyone.gather(verdict)[0]


def _size_of(growth: float) -> str:
    return f"the weights have grown {growth:,.0f} times" if growth < 1e9 else "the weights have exploded"
