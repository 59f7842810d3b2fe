"""A language model that a task consults and does not train: DPO's reference, or a teacher."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from shardtrain.losses.logits import Logits
from shardtrain.losses.token_scores import Result
from shardtrain.tasks.base import Caller
from shardtrain.tasks.grouped_lm import GroupedLM
from shardtrain.weights.blueprint import Blueprint


class Frozen(GroupedLM):
    """It is a task itself, so that an engine can take it, and tune it, just as it does the trained model."""

    is_trained = False

    def __init__(self, blueprint: Blueprint, role: str = "reference") -> None:
        super().__init__(blueprint.module)
        self.blueprint, self.role = blueprint, role
        self.engine: Caller | None = None  # without one, it is read whole on its first use
        self.is_sharded = False

    @torch.no_grad()
    def consult(self, batch: Mapping[str, Tensor], use: Callable[[Logits, Tensor], Result]) -> Result:
        """What `use` makes of its logits and the targets. All ranks must ask together."""
        if self.engine is not None:
            return self.engine.call(lambda batch, _samples: self.read_logits(batch, use)[0], batch, 0)
        self.blueprint.move_buffers(device := batch["input_ids"].device)
        self.blueprint.fill(self.model.parameters(), device)
        return self.read_logits(batch, use)[0]
