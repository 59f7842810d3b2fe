"""The default loss where labels are class ids: one for each sample, or for each of its positions."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from shardtrain.errors import UserError
from shardtrain.hf.traits import has_one_output
from shardtrain.losses.cross_entropy import cross_entropy_sum
from shardtrain.losses.logits import IGNORED
from shardtrain.tasks.base import Loss, Task, logits_of, warn_of_unused_losses


class ClassIds(Task):
    """Takes `(inputs, labels)`, or a mapping of the model's arguments with one of `labels` a sample."""

    def accepts(self, batch: Any) -> bool:
        if isinstance(batch, Mapping):
            is_regression = has_one_output(self.model)
            return _holds_class_ids(batch.get("labels")) and batch["labels"].ndim == 1 and not is_regression
        return isinstance(batch, Sequence) and len(batch) == 2 and _holds_class_ids(batch[1])

    def loss(self, batch: Any, samples: int) -> Loss:
        return self.cross_entropy(self.logits(batch), batch["labels" if isinstance(batch, Mapping) else 1])

    def logits(self, batch: Any) -> Tensor:
        if isinstance(batch, Mapping):
            output = self.model(**{key: batch[key] for key in batch if key != "labels"})
        else:
            output = self.model(batch[0])
        warn_of_unused_losses(output)
        return logits_of(output)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Loss:
        logits = _classes_last(logits, labels, hasattr(self.model, "get_output_embeddings"))
        count = (labels != IGNORED).sum()
        total = cross_entropy_sum(logits, labels.long())
        if self.model.training:
            return Loss(total, count)
        return Loss(total, count, {"accuracy": ((logits.argmax(-1).view_as(labels) == labels).sum(), count)})


def _holds_class_ids(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point()


def _classes_last(logits: Tensor, labels: Tensor, is_language_model: bool) -> Tensor:
    """torch's losses take the classes second, and sequence models put them last."""
    is_second = logits.ndim > 2 and logits.shape[:1] + logits.shape[2:] == labels.shape
    is_last = logits.shape[:-1].numel() == labels.numel()
    if is_last and (is_language_model or not is_second):
        return logits
    if is_second and not is_last:
        return logits.movedim(1, -1)
    problem = "either the second or the last axis could be the classes" if is_last else "they do not fit"
    raise UserError(
        f"model.loss is needed: the logits are {list(logits.shape)} and the labels {list(labels.shape)}, "
        f"so {problem}."
    )
