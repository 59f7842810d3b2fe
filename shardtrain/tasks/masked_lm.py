"""Predicting hidden tokens from those around them."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from shardtrain.data.formats.masked import MaskedTextFormat
from shardtrain.errors import UserError
from shardtrain.hf import traits
from shardtrain.losses.cross_entropy import cross_entropy_sum
from shardtrain.losses.logits import IGNORED
from shardtrain.tasks.base import Forward, Loss, Task, logits_of, warn_of_unused_losses
from shardtrain.tasks.causal_lm import head_on_scored_positions
from shardtrain.transforms import Compiler


class MaskedLM(Task):
    """Takes the model's arguments, and `labels` with the token to predict at each position that has one."""

    readers: ClassVar = {"text": MaskedTextFormat}

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._spares_head = False

    def tune(self, device: torch.device, compiler: Compiler) -> Forward:
        self._spares_head = traits.runs_transformers_code(self.model)
        return Forward()

    def to_device(self, batch: Any, device: torch.device) -> Any:
        if not (isinstance(batch, Mapping) and {"input_ids", "labels"} <= batch.keys()):
            raise UserError("task.name: masked_lm takes batches with `input_ids` and `labels`.")
        if self._spares_head:  # found on the host, or their number would have to come back from the GPU
            batch = {**batch, "scored": (batch["labels"] != IGNORED).flatten().nonzero().flatten()}
        return super().to_device(batch, device)

    def loss(self, batch: Mapping[str, Tensor], samples: int) -> Loss:
        arguments = dict(batch)
        ids, labels = arguments.pop("input_ids"), arguments.pop("labels")
        scored = arguments.pop("scored", None)
        with head_on_scored_positions(self.model, ids, scored):
            output = self.model(ids, **arguments)
        warn_of_unused_losses(output)
        logits, labels = logits_of(output), labels.flatten()
        if scored is not None and logits.shape[:-1] != ids.shape:
            labels = labels[scored]
        if logits.shape[:-1].numel() != len(labels):
            raise UserError(
                f"model: masked_lm needs a row of logits for each of the {list(ids.shape)} tokens, and "
                f"the model returns {list(logits.shape)}."
            )
        total, count = cross_entropy_sum(logits, labels), (labels != IGNORED).sum()
        if self.model.training:
            return Loss(total, count)
        return Loss(total, count, {"accuracy": ((logits.argmax(-1).flatten() == labels).sum(), count)})
