"""What a model's loss looks like to the trainer, and the cross-entropy that is used when none is given."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardtrain.config.schema.model import ModelConfig
from shardtrain.errors import UserError
from shardtrain.factories import load_factory

IGNORED = -100
LOGITS_IN_A_CHUNK = {"cpu": 2**21, "cuda": 2**26}  # to stay in the cache; to keep the GPU busy


class Loss(NamedTuple):
    total: Tensor
    units: Tensor | float  # how many tokens, boxes or samples `total` sums
    correct: Tensor | None = None  # how many of them a classifier got right


LossFunction = Callable[[nn.Module, Any, int], Loss]  # (model, batch, samples in the batch)


def build_loss(config: ModelConfig) -> LossFunction:
    return default_loss if config.loss is None else adapt_user_loss(load_factory(config.loss, "model.loss"))


def adapt_user_loss(function: Callable[..., Any]) -> LossFunction:
    def loss(model: nn.Module, batch: Any, samples: int) -> Loss:
        match function(model, batch):
            case Tensor() as mean if mean.numel() == 1:
                return Loss(mean.reshape(()).float() * samples, samples)
            case (Tensor() as total, count) if total.numel() == 1:
                return Loss(total.reshape(()).float(), count)
            case other:
                found = f"shape {list(other.shape)}" if isinstance(other, Tensor) else type(other).__name__
                raise UserError(f"model.loss must return a scalar tensor or (total, count), not {found}.")

    return loss


def default_loss(model: nn.Module, batch: Any, samples: int) -> Loss:
    if isinstance(batch, Mapping) and "input_ids" in batch:
        return _next_token_loss(model, batch)
    if isinstance(batch, Sequence) and len(batch) == 2 and _holds_class_ids(batch[1]):
        inputs, labels = batch
        logits = _logits(model(inputs))
        correct = None if model.training else (logits.argmax(-1) == labels).sum()
        return Loss(cross_entropy_sum(logits, labels.long()), (labels != IGNORED).sum(), correct)
    raise UserError(
        "model.loss is needed: the default cross-entropy takes (inputs, integer labels) or a mapping with "
        f"input_ids, and this batch is a {type(batch).__name__} of something else."
    )


def cross_entropy_sum(logits: Tensor, targets: Tensor) -> Tensor:
    """Summed cross-entropy, computed in fp32 without ever holding a large fp32 copy of the logits."""
    logits_NV, targets_N = logits.flatten(0, -2), targets.flatten()
    rows = (
        max(1, LOGITS_IN_A_CHUNK[logits.device.type] // logits_NV.shape[1]) if not logits.is_meta else 2**62
    )
    if len(logits_NV) <= rows:
        return F.cross_entropy(logits_NV.float(), targets_N, reduction="sum")
    return _ChunkedCrossEntropy.apply(logits_NV, targets_N, rows)


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits_NV: Tensor, targets_N: Tensor, rows: int) -> Tensor:
        ctx.save_for_backward(logits_NV, targets_N)
        ctx.rows = rows
        chunks = zip(logits_NV.split(rows), targets_N.split(rows), strict=True)
        return torch.stack([F.cross_entropy(x.float(), y, reduction="sum") for x, y in chunks]).sum()

    @staticmethod
    def backward(ctx: Any, *grad_total: Tensor) -> tuple[Tensor, None, None]:
        logits_NV, targets_N = ctx.saved_tensors
        grad_NV = torch.empty_like(logits_NV)
        weights_N1 = (targets_N != IGNORED)[:, None] * grad_total[0]
        columns = (logits_NV, targets_N.clamp(min=0)[:, None], weights_N1, grad_NV)
        for logits, targets, weights, grad in zip(*(x.split(ctx.rows) for x in columns), strict=True):
            scaled = logits.softmax(-1, dtype=torch.float32).mul_(weights)
            grad.copy_(scaled.scatter_add_(1, targets, -weights))
        return grad_NV, None, None


def _next_token_loss(model: nn.Module, batch: Mapping[str, Tensor]) -> Loss:
    if "targets" in batch:
        targets = batch["targets"]
    else:  # a user's dataset in Hugging Face's convention: labels that are not shifted yet
        labels = batch.get("labels", batch["input_ids"])
        if "labels" not in batch and "attention_mask" in batch:
            labels = labels.masked_fill(batch["attention_mask"] == 0, IGNORED)
        targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
    options: dict[str, Any] = {key: batch[key] for key in ("position_ids", "attention_mask") if key in batch}
    if hasattr(getattr(model, "config", None), "use_cache"):
        options["use_cache"] = False
    with _head_on_scored_positions(model, batch.get("scored")):
        logits = _logits(model(batch["input_ids"], **options))
    if logits.shape[:-1].numel() != targets.numel():
        targets = targets.flatten()[batch["scored"]]
    return Loss(cross_entropy_sum(logits, targets), (targets != IGNORED).sum())


@contextmanager
def _head_on_scored_positions(model: Any, scored: Tensor | None) -> Iterator[None]:
    """Spare the output head, often the largest layer, the prompts and the padding."""
    head = None
    if scored is not None and hasattr(model, "get_output_embeddings"):
        head = model.get_output_embeddings()
    if head is None:
        yield
        return
    with head.register_forward_pre_hook(lambda _, inputs: inputs[0].flatten(0, 1)[scored][None]):
        yield


def _logits(output: Any) -> Tensor:
    return getattr(output, "logits", output)


def _holds_class_ids(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point()
