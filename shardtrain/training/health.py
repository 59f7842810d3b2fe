"""Ending a run that is learning nothing, before it can say that it is done."""

from collections.abc import Sequence
from typing import Any

import torch

from shardtrain.checkpoint.format import StoredHealth
from shardtrain.config.problems import counted
from shardtrain.distributed.shard import Shard
from shardtrain.distributed.world import World
from shardtrain.errors import RunError, UserError
from shardtrain.update.loss_scale import LossScale

EMPTY_STEPS = 20  # at a run's start; sparse labels may leave a few steps with nothing to learn
_ADVICE = "Look for a NaN in the data or the loss, lower optimizer.lr, or leave fp16."


class Diverged(RunError):
    pass


class Health:
    """Every rank comes to the same verdicts."""

    def __init__(
        self, shards: Sequence[Shard], loss_scale: LossScale, most_skipped: int, world: World
    ) -> None:
        self._loss_scale, self._most_skipped, self._world = loss_scale, most_skipped, world
        self._shards = [shard for shard in shards if shard.trainable]
        self._were_infinite = self._sums().isinf()  # a model may forbid something with a weight of -inf
        self._empty_steps = 0
        self._verdict: str | None = None

    def state_dict(self) -> dict[str, Any]:
        return dict(StoredHealth(empty_steps=self._empty_steps))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._empty_steps = state["empty_steps"]

    @property
    def is_stepping(self) -> bool:
        """Whether the last step's loss and gradient were finite, or a lower loss scale may make them so."""
        return self._loss_scale.hopeless_steps == 0

    def condemn(self, reason: str) -> None:
        """End the run, once this step is logged."""
        self._verdict = f"{reason} {_ADVICE}"

    def note(self, step: int, had_units: bool) -> None:
        self._empty_steps += not had_units
        self._require(step, self._loss_scale.hopeless_steps, self._most_skipped, EMPTY_STEPS)

    def require_good_end(self, step: int) -> None:
        """One bad batch may happen to be the last. Two mean bad weights."""
        # DiLoCo's replicas each count their own, and one that is well will do.
        in_a_row = min(self._world.everyone.gather(self._loss_scale.hopeless_steps))
        self._require(step, in_a_row, min(2, step), step)

    def require_finite_weights(self, step: int) -> None:
        sums = self._sums()
        is_bad = (sums.isnan() | (sums.isinf() & ~self._were_infinite)).tolist()
        mine = next((shard.name for shard, bad in zip(self._shards, is_bad, strict=True) if bad), None)
        if self._world.everyone.sum_(torch.tensor(int(mine is not None))):
            name = next(filter(None, self._world.everyone.gather(mine)))
            raise Diverged(
                f"After step {step}, {name} is not finite, so the weights were not saved. "
                "Lower optimizer.lr, or raise the optimizer's eps."
            )

    def _require(self, step: int, in_a_row: int, skipped: int, empty: int) -> None:
        if self._verdict is not None:
            raise Diverged(self._verdict)
        if in_a_row >= skipped > 0:
            raise Diverged(
                f"The loss or its gradient was not finite for {counted(in_a_row, 'step')} in a row, up to "
                f"step {step}. Such steps are skipped. {_ADVICE}"
            )
        if self._empty_steps == step >= empty > 0:
            raise UserError(
                f"data: there was nothing to learn in the first {counted(step, 'step')}: the loss counted no "
                "token or sample. Look for labels that are all -100, or a count of 0 from model.loss."
            )

    def _sums(self) -> torch.Tensor:
        return torch.stack([shard.weight.sum() for shard in self._shards])
