"""A transformers model that is no causal language model, with the loss that it computes itself."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardtrain.hf.traits import argument_names, is_no_causal_lm, without_peft
from shardtrain.losses.logits import IGNORED
from shardtrain.tasks.base import Loss, Task


class ModelsOwnLoss(Task):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        base = without_peft(model)
        self._applies = is_no_causal_lm(base) and "labels" in argument_names(base)

    def accepts(self, batch: Any) -> bool:
        return self._applies and isinstance(batch, Mapping) and isinstance(batch.get("labels"), torch.Tensor)

    def loss(self, batch: Any, samples: int) -> Loss:
        mean, labels = self.model(**batch).loss.float(), batch["labels"]
        if labels.is_floating_point():
            return Loss(mean * samples, samples)
        count = (labels != IGNORED).sum()
        return Loss(torch.where(count > 0, mean, 0) * count, count)  # the mean of nothing is NaN
