"""A language model that a task consults and does not train: DPO's reference, or a teacher."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from shardtrain.losses.token_scores import Logits, Result
from shardtrain.tasks.base import Loss
from shardtrain.tasks.causal_lm import CausalLM
from shardtrain.weights.blueprint import Blueprint


class Frozen(CausalLM):
    """It is a task itself, so that an engine can take it, and tune it, just as it does the trained model."""

    is_trained = False

    def __init__(self, blueprint: Blueprint, role: str = "reference") -> None:
        super().__init__(blueprint.module)
        self.blueprint, self.role = blueprint, role
        self.engine: Any = None  # a `Backend`. Without one, it is read whole on its first use
        self.is_sharded = False
        self._question: Callable[[Any], None] | None = None

    @torch.no_grad()
    def consult(self, batch: Mapping[str, Tensor], use: Callable[[Logits, Tensor], Result]) -> Result:
        """What `use` makes of its logits and the targets. All ranks must ask together."""
        answers: list[Result] = []
        self._question = lambda batch: answers.append(self.read_logits(batch, use)[0])
        try:
            if self.engine is not None:
                self.engine.eval_pass(batch, 0)
            else:
                self.blueprint.move_buffers(device := batch["input_ids"].device)
                self.blueprint.fill(self.model.parameters(), device)
                self._question(batch)
        finally:
            self._question = None
        return answers[0]

    def loss(self, batch: Mapping[str, Tensor], samples: int) -> Loss:
        if self._question is None:  # as in the probe for packing
            return super().loss(batch, samples)
        self._question(batch)
        return Loss(torch.zeros(()), 0)
