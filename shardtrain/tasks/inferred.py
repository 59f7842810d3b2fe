"""Without `model.loss`, the form of a batch says what is to be learnt."""

from typing import Any

import torch
from torch import nn

from shardtrain.config.plan import Plan
from shardtrain.config.schema.recipe import Recipe
from shardtrain.data.sources import Data
from shardtrain.distributed.world import Group
from shardtrain.errors import UserError
from shardtrain.tasks.base import Forward, Loss, Task
from shardtrain.tasks.causal_lm import CausalLM
from shardtrain.tasks.class_ids import ClassIds
from shardtrain.tasks.models_own import ModelsOwnLoss
from shardtrain.tasks.reference_model import Frozen
from shardtrain.transforms import Compiler


class Inferred(Task):
    """For `causal_lm` and for users' own batches. The first candidate that accepts a batch gets it."""

    is_causal = True

    def __init__(self, model: nn.Module, z_loss: float = 0.0) -> None:
        super().__init__(model)
        others = [] if z_loss else [ClassIds(model), ModelsOwnLoss(model)]  # they would leave the term out
        self._candidates: list[Task] = [*others, CausalLM(model, z_loss)]

    @classmethod
    def of(cls, recipe: Recipe, model: nn.Module, frozen: Frozen | None) -> Task:
        return cls(model, recipe.task.z_loss)

    def prepare(self, plan: Plan, data: Data) -> None:
        self._candidates[-1].prepare(plan, data)

    def loss(self, batch: Any, samples: int) -> Loss:
        return self._task_for(batch).loss(batch, samples)

    def tune(self, device: torch.device, compiler: Compiler) -> Forward:
        tuned = [task.tune(device, compiler) for task in self._candidates]
        return next((forward for forward in tuned if forward != Forward()), Forward())

    def split_sequences(self, group: Group, tensor_ranks: int) -> None:
        self._candidates = self._candidates[-1:]  # the language model's
        self._candidates[0].split_sequences(group, tensor_ranks)

    def to_device(self, batch: Any, device: torch.device) -> Any:
        return self._task_for(batch).to_device(batch, device)

    def _task_for(self, batch: Any) -> Task:
        for task in self._candidates:
            if task.accepts(batch):
                return task
        raise UserError(
            "model.loss is needed: the default cross-entropy takes (inputs, integer labels) or a mapping "
            f"with input_ids, and this batch is a {type(batch).__name__} of something else."
        )
