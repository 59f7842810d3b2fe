"""Learning a teacher's distribution over the next token."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from torch import nn

from shardtrain.config.schema.recipe import Recipe
from shardtrain.config.schema.task import TaskConfig
from shardtrain.data.formats.prompts import Prompt
from shardtrain.losses.logits import Teacher
from shardtrain.losses.token_scores import token_scores
from shardtrain.sampling.rollouts import Rollout
from shardtrain.tasks.base import Loss, Task
from shardtrain.tasks.causal_lm import CausalLM
from shardtrain.tasks.on_policy import OnPolicy, rows_of, sampling_sums
from shardtrain.tasks.reference_model import Frozen


class Distill(CausalLM):
    """For each token, `alpha × T² × KL(teacher ‖ model) + (1 - alpha) × cross-entropy`."""

    readers: ClassVar = OnPolicy.readers
    frozen: Frozen

    def __init__(self, model: nn.Module, teacher: Frozen, config: TaskConfig) -> None:
        super().__init__(model)
        self.frozen, self._alpha, self._temperature = teacher, config.alpha, config.temperature

    @classmethod
    def of(cls, recipe: Recipe, model: nn.Module, frozen: Frozen | None) -> Task:
        assert frozen is not None
        if recipe.data.format == "prompts":
            return OnPolicyDistill(recipe, model, frozen)
        return cls(model, frozen, recipe.task)

    def to_device(self, batch: Any, device: torch.device) -> Any:
        # Each model attends in its own way, and may need other things worked out on the host.
        return {**super().to_device(batch, device), "teacher": self.frozen.to_device(batch, device)}

    def loss(self, batch: Mapping[str, Any], samples: int) -> Loss:
        teacher = _taught(self.frozen, batch.get("teacher", batch), self._temperature)
        scores, extra = self.read_logits(batch, partial(token_scores, teacher=teacher))
        plain, divergence = self.over_slices(scores.sum(1))
        count = self.count_targets(batch)
        total = self._alpha * self._temperature**2 * divergence + (1 - self._alpha) * plain
        metrics = {"divergence": (divergence.detach(), count), "plain_loss": (plain.detach(), count)}
        return self.with_extra_terms(Loss(total, count, metrics), extra)


class OnPolicyDistill(OnPolicy):
    """For each token that the model itself has sampled, `T² × KL(teacher ‖ model)`."""

    frozen: Frozen

    def batch_of(self, prompts: list[Prompt], rollouts: list[Rollout], is_fresh: bool) -> dict[str, Any]:
        return rows_of(prompts, rollouts) | {"terms": {"sums": sampling_sums(rollouts)}}

    def loss(self, batch: Mapping[str, Any], samples: int) -> Loss:
        teacher = _taught(self.frozen, batch.get("frozen", batch), self.config.temperature)
        scores, extra = self.read_logits(batch, partial(token_scores, teacher=teacher))
        divergence, count = scores[1].sum(), scores.shape[1]
        metrics = {"divergence": (divergence.detach(), count), **batch.get("terms", {}).get("sums", {})}
        return self.with_extra_terms(Loss(self.config.temperature**2 * divergence, count, metrics), extra)


def _taught(teacher: Frozen, batch: Mapping[str, Any], temperature: float) -> Teacher:
    logits = teacher.consult(batch, lambda logits, _: logits.in_compute_dtype(copy=teacher.is_sharded))
    return Teacher(logits, temperature)
