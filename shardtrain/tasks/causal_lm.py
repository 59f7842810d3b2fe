"""Predicting the next token."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardtrain.config.plan import Plan
from shardtrain.data.sources import Data
from shardtrain.distributed.world import Group
from shardtrain.errors import UserError
from shardtrain.hf import traits
from shardtrain.hf.attention import MasklessAttention
from shardtrain.hf.aux_loss import extra_terms_alone, find_samples, has_extra_terms
from shardtrain.hf.causality import sees_later_tokens
from shardtrain.hf.task_traits import chooses_modules, has_other_inputs
from shardtrain.hf.towers import BLANK_AT, tower_parameters
from shardtrain.losses.chunks import chunk_loss
from shardtrain.losses.cross_entropy import Totals, loss_of_logits
from shardtrain.losses.deferred_head import DeferredHead, DeferredLogits
from shardtrain.losses.head_loss import head_loss
from shardtrain.losses.logits import IGNORED, Logits
from shardtrain.losses.token_scores import Result, at_the_head
from shardtrain.models.attention_kernels import use_quickest_flash_attention
from shardtrain.models.gpt import GPT
from shardtrain.ops.attention import sample_starts
from shardtrain.parallel.context_parallel import SequenceSplit
from shardtrain.tasks.base import Forward, Loss, Task, logits_of, warn_of_unused_losses
from shardtrain.terminal import warn_once
from shardtrain.transforms import Compiler

_READ_HERE = {"input_ids", "targets", "labels", "scored", "samples", BLANK_AT}
_OF_IMAGES = {"pixel_values", BLANK_AT}
_ALWAYS_PASSED = {"position_ids", "attention_mask", "sample_starts"}


class CausalLM(Task):
    """Takes `input_ids` with shifted `targets`, or with transformers' `labels`.

    `scored`, if it is there, lists the flat positions that have a target. Other fields go to the model, if
    its `forward` names them.
    """

    is_causal = True

    def __init__(self, model: nn.Module, z_loss: float = 0.0) -> None:
        super().__init__(model)
        self._z_loss = z_loss
        self._base = base = traits.without_peft(model)
        self._has_extra_terms = has_extra_terms(base)
        self._passed = (traits.argument_names(base) | _ALWAYS_PASSED) - _READ_HERE
        self._has_seen_a_batch = self._skips_blank_images = False
        self._head: DeferredHead | None = None
        self._kernel: Callable[..., Any] = chunk_loss
        self._attention: MasklessAttention | None = None
        self._split: SequenceSplit | None = None

    def accepts(self, batch: Any) -> bool:
        return isinstance(batch, Mapping) and "input_ids" in batch

    def prepare(self, plan: Plan, data: Data) -> None:
        """DDP lets ranks differ in what they run. Dropout may go by a batch's shape, though."""
        if data.has_images and plan.recipe.backend.name == "ddp":
            trained = {name for name, parameter in self.model.named_parameters() if parameter.requires_grad}
            is_steady = plan.recipe.batch.dropout_per == "sample" or not traits.has_dropout(self.model)
            self._skips_blank_images = is_steady and bool(trained - tower_parameters(self.model))

    def tune(self, device: torch.device, compiler: Compiler) -> Forward:
        model = self.model
        # A subclass, or code that came with the weights, may do anything with its head.
        is_known = isinstance(model, GPT) or traits.is_transformers_class(model)
        if not is_known or traits.is_no_causal_lm(model):
            return Forward()
        is_unaltered, head = traits.is_unaltered(model), model.get_output_embeddings()
        if type(head) is nn.Linear and not traits.has_hooks(head):
            self._head = DeferredHead(model, head)
            self._kernel = compiler(chunk_loss)
        if not is_unaltered:
            return Forward()
        if device.type == "cuda":
            self._attention = MasklessAttention.of(model)
        if self._attention:
            use_quickest_flash_attention(model, device)
        if has_other_inputs(model):
            return Forward()
        return Forward(not chooses_modules(model), (model.get_input_embeddings(), head) if self._head else ())

    def split_sequences(self, group: Group, tensor_ranks: int) -> None:
        self._split = SequenceSplit(self._base, group, tensor_ranks)
        self._attention = self._split.attention
        self._passed.add("split_attention")

    def over_slices(self, part: Tensor) -> Tensor:
        """A sum over this rank's tokens, made one over the whole of its rows."""
        return part if self._split is None else self._split.add_up(part)

    def count_targets(self, batch: Mapping[str, Tensor]) -> Tensor:
        """In the whole of its rows."""
        return batch["targets_in_rows"] if self._split else (targets_of(batch) != IGNORED).sum()

    def to_device(self, batch: Any, device: torch.device) -> Any:
        if not self._has_seen_a_batch:
            self._has_seen_a_batch = True
            self._check_targets(batch)
        if unread := sorted(map(str, batch.keys() - self._passed - _READ_HERE)):
            warn_once(
                f"data: neither the model nor the default loss reads {', '.join(unread)} of a batch. "
                "If that should change the result, give a model.loss."
            )
        if self._skips_blank_images and BLANK_AT in batch and not (self.frozen and self.frozen.is_sharded):
            batch = _without_blank_image(batch, self._passed)
        if self._split:
            if batch.keys() & _OF_IMAGES:
                raise UserError("backend.context_parallel: a sequence with images cannot be split. Use 1.")
            return self._split.take_slice(batch, targets_of(batch), self._passed, device)
        # Found on the host, because the number of samples would otherwise have to come back from the GPU.
        if self._attention and batch.keys() & self._passed == {"position_ids"}:
            starts = sample_starts(batch["position_ids"], batch["input_ids"].shape)
            batch = batch if starts is None else {**batch, "sample_starts": starts.pin_memory()}
        moved = super().to_device(batch, device)
        return (
            {**moved, "samples": find_samples(batch, targets_of(batch))} if self._has_extra_terms else moved
        )

    def loss(self, batch: Mapping[str, Tensor], samples: int) -> Loss:
        targets, (logits, extra) = targets_of(batch).flatten(), self._forward(batch)
        # It steadies training, and says nothing of the model: `eval_loss` is without it.
        coefficient, count = self._z_loss * self.model.training, self.count_targets(batch)
        total, z_loss = _loss(logits, targets, batch.get("scored"), coefficient, self._kernel)
        if not coefficient:
            return self.with_extra_terms(Loss(self.over_slices(total), count), extra)
        total, z_loss = self.over_slices(torch.stack([total, z_loss]))
        return self.with_extra_terms(Loss(total, count, {"z_loss": (z_loss.detach(), count)}), extra)

    def read_logits(
        self, batch: Mapping[str, Tensor], use: Callable[[Logits, Tensor], Result]
    ) -> tuple[Result, Tensor | None]:
        """For other losses: what `use` makes of the scored logits and their targets, and the extra terms."""
        logits, extra = self._forward(batch)
        return at_the_head(logits, targets_of(batch).flatten(), batch.get("scored"), use), extra

    @staticmethod
    def with_extra_terms(loss: Loss, mean: Tensor | None) -> Loss:
        if mean is None:
            return loss
        extra = mean * loss.units
        return Loss(
            loss.total + extra, loss.units, {**loss.metrics, "aux_loss": (extra.detach(), loss.units)}
        )

    def _forward(self, batch: Mapping[str, Tensor]) -> tuple[Tensor | DeferredLogits, Tensor | None]:
        model, ids, scored = self.model, batch["input_ids"], batch.get("scored")
        arguments = self._arguments(batch)
        with self._head.standing_in() if self._head else head_on_scored_positions(model, ids, scored):
            if not self._has_extra_terms:
                output = model(ids, **arguments)
            else:
                with extra_terms_alone(self._base, batch, self.over_slices if self._split else None):
                    output = model(ids, labels=ids, **arguments)
        if not self._has_extra_terms:
            warn_of_unused_losses(output)
        return logits_of(output), output.loss if self._has_extra_terms else None

    def _arguments(self, batch: Mapping[str, Tensor]) -> dict[str, Any]:
        arguments: dict[str, Any] = {key: batch[key] for key in batch if key in self._passed}
        if self._attention:
            self._attention.use(self._split is not None or "sample_starts" in arguments or not arguments)
        return arguments | traits.without_cache(self.model)

    def _check_targets(self, batch: Mapping[str, Tensor]) -> None:
        ids, targets = batch["input_ids"], targets_of(batch)
        if (first := traits.first_argument(self._base)) in batch.keys() & self._passed:
            raise UserError(
                f"model.loss is needed: the default loss gives the model its tokens first, and "
                f"{type(self._base).__name__} takes {first} there."
            )
        if targets.shape != ids.shape or not (is_scored := targets[..., :-1] != IGNORED).any():
            return
        are_next_tokens = (targets[..., :-1] == ids[..., 1:])[is_scored].all()
        if are_next_tokens and traits.runs_transformers_code(self._base) and sees_later_tokens(self._base):
            raise UserError(
                f"model: in {type(self._base).__name__} each token sees those after it, so predicting the "
                "next one would teach it nothing. Give each batch `labels` for its task, or give model.loss."
            )
        if not are_next_tokens and "targets" not in batch:
            warn_once(
                "data: `labels` differ from `input_ids`, and are shifted by one token, as in transformers' "
                "causal language models. If each is what to predict at its own position, call them `targets`."
            )


def _loss(
    logits: Tensor | DeferredLogits,
    targets: Tensor,
    scored: Tensor | None,
    z_loss: float,
    kernel: Callable[..., Any],
) -> Totals:
    if (
        isinstance(logits, DeferredLogits)
        and logits.is_pending
        and logits.hidden.shape[:-1].numel() == len(targets)
    ):
        wanted = targets if scored is None else targets[scored]
        return logits.use(scored, lambda own: head_loss(own, wanted, z_loss, kernel))
    logits = logits.real if isinstance(logits, DeferredLogits) else logits
    positions = logits.shape[:-1].numel()
    if positions == len(targets):
        return loss_of_logits(logits, targets, z_loss)
    if scored is not None and positions == len(scored):
        return loss_of_logits(logits, targets[scored], z_loss)
    raise UserError(
        f"model.loss is needed: the default loss takes one row of logits for each of the {len(targets)} "
        f"tokens of this batch, and the logits are {list(logits.shape)}."
    )


def _without_blank_image(batch: Mapping[str, Tensor], of_the_image: set[str]) -> dict[str, Tensor]:
    text = {key: batch[key][:, : int(batch[BLANK_AT])].contiguous() for key in ("input_ids", "targets")}
    scored = (text["targets"] != IGNORED).flatten().nonzero()[:, 0]
    return {key: batch[key] for key in batch.keys() - of_the_image - {BLANK_AT}} | text | {"scored": scored}


def targets_of(batch: Mapping[str, Tensor]) -> Tensor:
    if "targets" in batch:
        return batch["targets"]
    labels = batch.get("labels", batch["input_ids"])
    if "labels" not in batch and "attention_mask" in batch:
        labels = labels.masked_fill(batch["attention_mask"] == 0, IGNORED)
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED)


@contextmanager
def head_on_scored_positions(model: Any, ids: Tensor, scored: Tensor | None) -> Iterator[None]:
    """Spare the output head, often the largest layer, the prompts and the padding."""
    if scored is None or (head := traits.output_head(model)) is None:
        yield
        return

    def select(_head: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
        # A model that puts tokens of its own in front, as prompt tuning does, has moved the positions.
        return inputs[0].flatten(0, 1)[scored][None] if inputs[0].shape[:-1] == ids.shape else None

    with head.register_forward_pre_hook(select):
        yield
