"""Without `model.loss`, the form of a batch says what is to be learnt."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardtrain.distributed.world import Group
from shardtrain.errors import UserError
from shardtrain.tasks.base import Compiler, Forward, Loss, Task


class Inferred(Task):
    is_causal = True

    def __init__(self, model: nn.Module, candidates: list[Task]) -> None:
        super().__init__(model)
        self._candidates = candidates
        self._latest = candidates[0]

    def loss(self, batch: Any, samples: int) -> Loss:
        self._latest = self._task_for(batch)
        return self._latest.loss(batch, samples)

    def score(self, *rows: torch.Tensor) -> Mapping[str, float]:
        return self._latest.score(*rows)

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
