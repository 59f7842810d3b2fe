"""`task.name: classification`: a class, several or a number for each sample, and its metrics."""

from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardtrain.config.schema.recipe import Recipe
from shardtrain.errors import UserError
from shardtrain.extras import install_command
from shardtrain.hf.task_traits import reads_last_position, says_regression, without_generation
from shardtrain.hf.traits import without_peft
from shardtrain.losses.logits import IGNORED
from shardtrain.tasks.base import Loss, Task
from shardtrain.tasks.class_ids import ClassIds
from shardtrain.tasks.inferred import Inferred
from shardtrain.tasks.models_own import ModelsOwnLoss
from shardtrain.tasks.reference_model import Frozen
from shardtrain.terminal import warn_once


class Classification(ClassIds):
    """Floating-point labels are numbers to predict, by the mean squared error.

    With `takes_flags`, several of them for a sample are a 0 or 1 for each class.
    """

    counts_tokens = False

    def __init__(self, model: nn.Module, regression: bool | None, takes_flags: bool = False) -> None:
        super().__init__(model)
        base = without_peft(model)
        self._regression = says_regression(base) if regression is None else regression
        self._models_own = ModelsOwnLoss(model)
        self._settings, self._takes_flags = without_generation(model), takes_flags
        self._reads_last_position = reads_last_position(base)

    @classmethod
    def of(cls, recipe: Recipe, model: nn.Module, frozen: Frozen | None) -> Task:
        if recipe.data.collate and not recipe.task.name:  # its batches may be of any form
            return Inferred(model)
        return cls(model, recipe.task.regression, bool(recipe.data.format and not recipe.data.collate))

    def to_device(self, batch: Any, device: torch.device) -> Any:
        if self._reads_last_position and isinstance(batch, Mapping) and "attention_mask" in batch:
            batch = _padded_on_the_left(batch)
        return super().to_device(batch, device)

    def logits(self, batch: Any) -> Tensor:
        return super().logits({**batch, **self._settings} if isinstance(batch, Mapping) else batch)

    def loss(self, batch: Any, samples: int) -> Loss:
        if not isinstance(labels := _labels_of(batch), Tensor):
            raise UserError(
                "task.name: classification takes (inputs, labels) or a mapping with `labels`, and this "
                f"batch is a {type(batch).__name__} of something else. Change the data, or give model.loss."
            )
        if self._takes_flags and labels.ndim == 2:
            return self._binary_cross_entropy(self.logits(batch), labels)
        is_one_each = labels.numel() == len(labels)
        if self._regression or (self._regression is None and labels.is_floating_point() and is_one_each):
            return self._squared_error(self.logits(batch), labels)
        if labels.is_floating_point():  # several classes for a sample, or a distribution over them
            if not self._models_own.accepts(batch):
                raise UserError("model.loss is needed: the labels are neither class ids nor one number each.")
            return self._models_own.loss({**batch, **self._settings}, samples)
        logits = self.logits(batch)
        if logits.shape[1:] == (1,):  # a reranker's score. Beside a zero, its cross-entropy is the binary one
            logits = F.pad(logits, (1, 0))
        loss = self.cross_entropy(logits, labels)
        if self.model.training or not is_one_each:
            return loss
        return loss._replace(rows=(logits.flatten(1).argmax(1), labels.flatten()))

    def score(self, *rows: Tensor) -> Mapping[str, float]:
        if find_spec("sklearn") is None:
            warn_once(f"F1 and the errors of a regression need scikit-learn: {install_command('vision')}")
            return {}
        from sklearn import metrics

        predicted, labels = rows
        if labels.dtype == torch.bool:
            f1 = partial(metrics.f1_score, labels, predicted, zero_division=0)
            return {"f1": f1(average="micro"), "macro_f1": f1(average="macro")}
        if not labels.is_floating_point():
            counts = labels != IGNORED
            return {
                "f1": metrics.f1_score(labels[counts], predicted[counts], average="macro", zero_division=0)
            }
        if not (predicted.isfinite().all() and labels.isfinite().all()):  # the loss says so
            return {}
        errors = {
            "rmse": metrics.root_mean_squared_error(labels, predicted),
            "mae": metrics.mean_absolute_error(labels, predicted),
        }
        return errors | ({"r2": metrics.r2_score(labels, predicted)} if len(labels) > 1 else {})

    def _binary_cross_entropy(self, logits: Tensor, flags: Tensor) -> Loss:
        if logits.shape != flags.shape:
            raise UserError(
                f"model: the data has {flags.shape[1]} classes, and the outputs are {list(logits.shape)}."
            )
        total = F.binary_cross_entropy_with_logits(logits.float(), flags, reduction="sum")
        if self.model.training:
            return Loss(total, flags.numel())
        predicted, wanted = logits > 0, flags.bool()
        accuracy = (predicted == wanted).all(1).sum(), len(flags)
        return Loss(total, flags.numel(), {"accuracy": accuracy}, (predicted, wanted))

    def _squared_error(self, outputs: Tensor, labels: Tensor) -> Loss:
        if outputs.numel() != labels.numel():
            raise UserError(
                f"model: regression needs an output for each label, but they are {list(outputs.shape)} "
                f"and the labels {list(labels.shape)}. For classes, give integer labels."
            )
        predicted, labels = outputs.float().reshape(len(labels), -1), labels.float().reshape(len(labels), -1)
        rows = () if self.model.training else (predicted, labels)
        return Loss(F.mse_loss(predicted, labels, reduction="sum"), labels.numel(), rows=rows)


def _padded_on_the_left(batch: Mapping[str, Any]) -> dict[str, Any]:
    order_BT = batch["attention_mask"].argsort(dim=1, stable=True)
    of_tokens = batch.keys() & {"input_ids", "attention_mask", "token_type_ids"}
    return {**batch, **{key: batch[key].gather(1, order_BT) for key in of_tokens}}


def _labels_of(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return batch.get("labels")
    return batch[1] if isinstance(batch, Sequence) and len(batch) == 2 else None
