"""Predicting the next token."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardtrain.models.attention import MasklessAttention, sample_starts
from shardtrain.models.gpt import GPT
from shardtrain.tasks.base import Compiler, Forward, Loss, Task, logits_of
from shardtrain.tasks.cross_entropy import IGNORED, cross_entropy_sum
from shardtrain.tasks.deferred_head import DeferredHead, DeferredLogits
from shardtrain.tasks.extra_terms import extra_terms_alone, find_samples, has_extra_terms


class CausalLM(Task):
    """Takes `input_ids` with shifted `targets`, or with transformers' `labels`.

    `scored`, if it is there, lists the flat positions that have a target.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._has_extra_terms = _is_from_transformers(model) and has_extra_terms(model)
        self._head: DeferredHead | None = None
        self._attention: MasklessAttention | None = None

    def accepts(self, batch: Any) -> bool:
        return isinstance(batch, Mapping) and "input_ids" in batch

    def tune(self, device: torch.device, compiler: Compiler) -> Forward:
        model = self.model
        if not isinstance(model, GPT) and not _is_from_transformers(model):
            return Forward()
        if device.type == "cuda":
            self._attention = MasklessAttention.of(model)
        head = model.get_output_embeddings()
        if type(head) is nn.Linear and not _has_hooks(head):
            self._head = DeferredHead(model, head, compiler)
        if getattr(getattr(model, "config", None), "sub_configs", None):
            return Forward()  # models that also see images read their embedding from outside it
        chooses = any(
            "expert" in name or getattr(module, "layerdrop", 0) for name, module in model.named_modules()
        )
        return Forward(not chooses, (model.get_input_embeddings(), head) if self._head else ())

    def to_device(self, batch: Any, device: torch.device) -> Any:
        # Found on the host, because the number of samples would otherwise have to come back from the GPU.
        if self._attention and "position_ids" in batch and "attention_mask" not in batch:
            starts = sample_starts(batch["position_ids"], batch["input_ids"].shape)
            batch = batch if starts is None else {**batch, "sample_starts": starts.pin_memory()}
        moved = super().to_device(batch, device)
        return {**moved, "samples": find_samples(batch, _targets(batch))} if self._has_extra_terms else moved

    def loss(self, batch: Mapping[str, Tensor], samples: int) -> Loss:
        model, targets, scored = self.model, _targets(batch).flatten(), batch.get("scored")
        arguments, count = self._arguments(batch), (targets != IGNORED).sum()
        with self._head.standing_in() if self._head else _head_on_scored_positions(model, scored):
            if not self._has_extra_terms:
                output = model(batch["input_ids"], **arguments)
            else:
                with extra_terms_alone(model, batch):
                    output = model(batch["input_ids"], labels=batch["input_ids"], **arguments)
        total = _cross_entropy(logits_of(output), targets, scored)
        if not self._has_extra_terms:
            return Loss(total, count)
        extra = output.loss * count
        return Loss(total + extra, count, {"aux_loss": (extra.detach(), count)})

    def _arguments(self, batch: Mapping[str, Tensor]) -> dict[str, Any]:
        arguments: dict[str, Any] = {
            key: batch[key] for key in ("position_ids", "attention_mask", "sample_starts") if key in batch
        }
        if self._attention:
            self._attention.use("sample_starts" in arguments or not arguments)
        config: Any = getattr(self.model, "config", None)
        if hasattr(config.get_text_config() if hasattr(config, "get_text_config") else config, "use_cache"):
            arguments["use_cache"] = False
        return arguments


def _cross_entropy(logits: Tensor | DeferredLogits, targets: Tensor, scored: Tensor | None) -> Tensor:
    if isinstance(logits, DeferredLogits) and logits.is_pending:
        hidden = logits.hidden.flatten(0, -2)
        if scored is not None:
            hidden, targets = hidden[scored], targets[scored]
        return logits.head(hidden, targets, logits.squash)
    logits = logits.real if isinstance(logits, DeferredLogits) else logits
    return cross_entropy_sum(
        logits, targets if logits.shape[:-1].numel() == len(targets) else targets[scored]
    )


def _targets(batch: Mapping[str, Tensor]) -> Tensor:
    if "targets" in batch:
        return batch["targets"]
    labels = batch.get("labels", batch["input_ids"])
    if "labels" not in batch and "attention_mask" in batch:
        labels = labels.masked_fill(batch["attention_mask"] == 0, IGNORED)
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED)


def _is_from_transformers(model: nn.Module) -> bool:
    """A subclass, or code that came with the weights, may do anything with its head."""
    return type(model).__module__.startswith("transformers.") and hasattr(model, "get_output_embeddings")


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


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
