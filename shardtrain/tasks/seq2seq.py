"""Writing one text, given another."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardtrain.errors import UserError
from shardtrain.hf.traits import argument_names, is_encoder_decoder, runs_transformers_code, without_peft
from shardtrain.losses.logits import IGNORED
from shardtrain.tasks.base import Loss, Task


class Seq2Seq(Task):
    """The model is given `labels`: it knows how its decoder starts, and which terms its loss has."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        base = without_peft(model)
        lacks_decoder = runs_transformers_code(base) and not is_encoder_decoder(base)
        if "labels" not in (names := argument_names(base)) or lacks_decoder:
            raise UserError(
                f"model: seq2seq needs an encoder-decoder that takes `labels` and returns a `loss`, and "
                f"{type(base).__name__} is none. Give model.loss, or another task.name."
            )
        self._settings = {"use_cache": False} if "use_cache" in names else {}

    def loss(self, batch: Any, samples: int) -> Loss:
        if not (isinstance(batch, Mapping) and "labels" in batch):
            raise UserError("task.name: seq2seq takes batches with the model's arguments and `labels`.")
        output, labels = self.model(**{**self._settings, **batch}), batch["labels"]
        parts = output if isinstance(output, Mapping) else {"loss": getattr(output, "loss", output)}
        count = (labels != IGNORED).sum()
        total = torch.where(count > 0, parts["loss"].float(), 0) * count  # the mean of nothing is NaN
        if self.model.training or "logits" not in parts:
            return Loss(total, count)
        return Loss(total, count, {"accuracy": ((parts["logits"].argmax(-1) == labels).sum(), count)})
