"""Learning a teacher's distribution over the next token."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from shardtrain.config.schema.recipe import Recipe
from shardtrain.config.schema.task import TaskConfig
from shardtrain.losses.logits import Teacher
from shardtrain.losses.token_scores import token_scores
from shardtrain.tasks.base import Loss, Task
from shardtrain.tasks.causal_lm import CausalLM
from shardtrain.tasks.reference_model import Frozen


class Distill(CausalLM):
    """For each token, `alpha × T² × KL(teacher ‖ model) + (1 - alpha) × cross-entropy`."""

    frozen: Frozen

    def __init__(self, model: nn.Module, teacher: Frozen, config: TaskConfig) -> None:
        super().__init__(model)
        self.frozen, self._alpha, self._temperature = teacher, config.alpha, config.temperature

    @classmethod
    def of(cls, recipe: Recipe, model: nn.Module, frozen: Frozen | None) -> Task:
        assert frozen is not None
        return cls(model, frozen, recipe.task)

    def to_device(self, batch: Any, device: torch.device) -> Any:
        # Each model attends in its own way, and may need other things worked out on the host.
        return {**super().to_device(batch, device), "teacher": self.frozen.to_device(batch, device)}

    def loss(self, batch: Mapping[str, Any], samples: int) -> Loss:
        taught = self.frozen.consult(
            batch.get("teacher", batch),
            lambda logits, _: logits.in_compute_dtype(copy=self.frozen.is_sharded),
        )
        scores, extra = self.read_logits(
            batch, partial(token_scores, teacher=Teacher(taught, self._temperature))
        )
        plain, divergence = self.over_slices(scores.sum(1))
        count = self.count_targets(batch)
        total = self._alpha * self._temperature**2 * divergence + (1 - self._alpha) * plain
        metrics = {"divergence": (divergence.detach(), count), "plain_loss": (plain.detach(), count)}
        return self.with_extra_terms(Loss(total, count, metrics), extra)
