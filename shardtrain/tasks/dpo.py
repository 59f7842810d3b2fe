"""Direct preference optimization."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardtrain.config.schema.recipe import Recipe
from shardtrain.errors import UserError
from shardtrain.hf.task_traits import turn_dropout_off
from shardtrain.losses.token_scores import token_scores
from shardtrain.tasks.base import Forward, Loss, Task
from shardtrain.tasks.causal_lm import CausalLM
from shardtrain.tasks.reference_model import Frozen
from shardtrain.tasks.shared_prompts import SharedPrompts, attention_mask
from shardtrain.terminal import log
from shardtrain.transforms import Compiler


class DPO(CausalLM):
    """Takes a language model's batch whose first half are the chosen replies, and the rest the rejected.

    With no `reference`, that is the model without its adapters.
    """

    counts_tokens = False

    def __init__(
        self, model: nn.Module, reference: Frozen | None, beta: float, shares_prompts: bool = True
    ) -> None:
        super().__init__(model)
        assert reference is not None or hasattr(model, "disable_adapter")
        self.frozen, self._beta, self._shares_prompts = reference, beta, shares_prompts
        self._shared: SharedPrompts | None = None
        if turn_dropout_off(model):  # against a reference that has none, it would be noise in every reward
            log.info("dpo turns the model's dropout off.")

    @classmethod
    def of(cls, recipe: Recipe, model: nn.Module, frozen: Frozen | None) -> Task:
        shares_prompts = recipe.batch.dropout_per != "sample"  # the other pairs decide if it pays
        return cls(model, frozen, recipe.task.beta, shares_prompts)

    def tune(self, device: torch.device, compiler: Compiler) -> Forward:
        if self._shares_prompts and not self._has_extra_terms:  # those are taken for each whole chat
            self._shared = SharedPrompts.of(self.model, device)
        return super().tune(device, compiler)

    def samples_of_rows(self, batch: Any, samples: int) -> list[list[int]]:
        return [[*range(samples)] * 2]

    def to_device(self, batch: Any, device: torch.device) -> Any:
        if not self.accepts(batch) or len(batch["input_ids"]) % 2 or not {"targets", "labels"} & batch.keys():
            raise UserError(
                "data: dpo takes a mapping of `input_ids` and `labels`, with a row for each chosen reply "
                "and then one for each rejected reply."
            )
        moved = super().to_device(batch, device)
        if self._shared and not self._split and (shared := self._shared.rearranged(batch)):
            if device.type == "cuda":
                shared = {key: value.pin_memory() for key, value in shared.items()}
            return Task.to_device(self, shared, device) | {"unshared": moved}
        if "samples" in moved:  # a pair's share of the loss does not grow with its length
            moved = {**moved, "samples": [sample._replace(targets=1) for sample in moved["samples"]]}
        return moved

    def loss(self, batch: Mapping[str, Any], samples: int) -> Loss:
        unshared = batch.get("unshared", batch)
        if unshared is not batch:
            batch = {**batch, "attention_mask": attention_mask(batch["parts"])}
        reference = self._reference_scores(batch)  # first, while no activations are held
        scores, extra = self.read_logits(batch, token_scores)
        # Subtracted token by token, since two long sums would cancel most of each other's digits.
        ratios_B = self.over_slices(_sum_rows((reference - scores)[0], unshared))
        chosen, rejected = self._beta * ratios_B.view(2, -1)
        margins, pairs = chosen - rejected, len(chosen)
        sums = {
            "reward_margin": margins,
            "reward_accuracy": margins > 0,
            "reward_chosen": chosen,
            "reward_rejected": rejected,
        }
        metrics = {name: (values.detach().sum(), pairs) for name, values in sums.items()}
        return self.with_extra_terms(Loss(-F.logsigmoid(margins).sum(), pairs, metrics), extra)

    @torch.no_grad()
    def _reference_scores(self, batch: Mapping[str, Tensor]) -> Tensor:
        if self.frozen is not None:
            return self.frozen.consult(batch, token_scores)
        with self.model.disable_adapter():
            return self.read_logits(batch, token_scores)[0]


def _sum_rows(values_N: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
    shape = batch["input_ids"].shape
    if "scored" in batch:
        values_N = values_N.new_zeros(shape.numel()).index_put((batch["scored"],), values_N)
    return values_N.view(shape).sum(1)
