"""Direct preference optimization, and its variants IPO, SimPO and ORPO."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardtrain.config.plan import Plan
from shardtrain.config.schema.recipe import Recipe
from shardtrain.data.feed import MicroBatch
from shardtrain.data.sources import Data
from shardtrain.distributed.device import pinned
from shardtrain.errors import UserError
from shardtrain.hf.task_traits import turn_dropout_off
from shardtrain.losses.logits import IGNORED
from shardtrain.losses.token_scores import token_scores
from shardtrain.tasks.base import Forward, Loss, PlainStep, Step, Task
from shardtrain.tasks.causal_lm import CausalLM, targets_of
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
        self.frozen, self._beta, self._shares_prompts = reference, beta, shares_prompts
        self._shared: SharedPrompts | None = None
        if turn_dropout_off(model):  # it would be noise in every reward
            log.info("dpo turns the model's dropout off.")

    @classmethod
    def of(cls, recipe: Recipe, model: nn.Module, frozen: Frozen | None) -> Task:
        task = recipe.task
        shares_prompts = recipe.batch.dropout_per != "sample"  # the other pairs decide if it pays
        if task.loss_type == "simpo":
            return SimPO(model, task.beta, task.simpo_gamma, shares_prompts)
        kind = IPO if task.loss_type == "ipo" else ORPO if task.loss_type == "orpo" else DPO
        return kind(model, frozen, task.beta, shares_prompts)

    def tune(self, device: torch.device, compiler: Compiler) -> Forward:
        if self._shares_prompts and not self._has_extra_terms:  # those are taken for each whole chat
            self._shared = SharedPrompts.of(self.model, device)
        return super().tune(device, compiler)

    def samples_of_rows(self, batch: Any, samples: int) -> list[list[int]]:
        return [[*range(samples)] * 2]

    def to_device(self, batch: Any, device: torch.device) -> Any:
        self._require_pairs(batch)
        moved = super().to_device(batch, device)
        if self._shared and not self._split and (shared := self._shared.rearranged(batch)):
            return Task.to_device(self, pinned(shared, device), device) | {"unshared": moved}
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
        loss = self._compare(
            _in_rows((reference - scores)[0], unshared), targets_of(unshared) != IGNORED, batch
        )
        return self.with_extra_terms(loss, extra)._replace(rows=loss.rows)

    def _compare(self, ratios_BT: Tensor, is_scored_BT: Tensor, batch: Mapping[str, Any]) -> Loss:
        """The loss, from each token's log-probability less that under any reference."""
        chosen, rejected = self._beta * self._sums(ratios_BT)
        return preference_loss(-F.logsigmoid(chosen - rejected), chosen, rejected)

    def _sums(self, values_BT: Tensor) -> Tensor:
        """(2, pairs): over each chosen row, and over each rejected one."""
        return self.over_slices(values_BT.sum(1, dtype=torch.float32)).view(2, -1)

    def _means(self, values_BT: Tensor, counts_BT: Tensor) -> Tensor:
        return self._sums(values_BT * counts_BT) / self._sums(counts_BT).clamp(min=1)

    @torch.no_grad()
    def _reference_scores(self, batch: Mapping[str, Tensor]) -> Tensor | float:
        if self.frozen is not None:
            return self.frozen.consult(batch, token_scores)
        with self.model.disable_adapter():
            return self.read_logits(batch, token_scores)[0]

    def _require_pairs(self, batch: Any) -> None:
        if not self.accepts(batch) or len(batch["input_ids"]) % 2 or not {"targets", "labels"} & batch.keys():
            raise UserError(
                "data: dpo takes a mapping of `input_ids` and `labels`, with a row for each chosen reply "
                "and then one for each rejected reply."
            )


class IPO(DPO):
    """Draws the margin for each token towards 1 / (2 beta), where DPO would widen it without end."""

    def _compare(self, ratios_BT: Tensor, is_scored_BT: Tensor, batch: Mapping[str, Any]) -> Loss:
        chosen, rejected = self._means(ratios_BT, is_scored_BT)
        losses = (chosen - rejected - 1 / (2 * self._beta)).square()
        return preference_loss(losses, *self._beta * self._sums(ratios_BT))


class _WithoutReference(DPO):
    def _reference_scores(self, batch: Mapping[str, Tensor]) -> Tensor | float:
        return 0.0


class SimPO(_WithoutReference):
    """A reply's reward is its mean log-probability, and the chosen one's should lead by `gamma`."""

    def __init__(self, model: nn.Module, beta: float, gamma: float, shares_prompts: bool = True) -> None:
        super().__init__(model, None, beta, shares_prompts)
        self._gamma = gamma

    def _compare(self, ratios_BT: Tensor, is_scored_BT: Tensor, batch: Mapping[str, Any]) -> Loss:
        chosen, rejected = self._beta * self._means(ratios_BT, is_scored_BT)
        return preference_loss(-F.logsigmoid(chosen - rejected - self._gamma), chosen, rejected)


class ORPO(_WithoutReference):
    """The next-token loss of the chosen chats, prompts included, plus beta times a loss on the replies' odds.

    The first is a mean over the step's tokens and the second over its pairs, so a step counts both before
    its passes. An evaluation puts the two together at its end.
    """

    _pairs_per_token: Tensor | float = 1.0

    def prepare(self, plan: Plan, data: Data) -> None:
        if data.has_images:
            raise UserError(
                "task.loss_type: orpo learns the prompts too, and an image's tokens cannot be predicted. "
                "For chats with images, use sigmoid, ipo or simpo."
            )
        super().prepare(plan, data)

    def take_step(self, step: Step) -> None:
        device = step.mesh.world.device
        counts = pinned(self._count(step.micro_batches), device)
        pairs, tokens = step.mesh.sum_over_dp_(counts.to(device, non_blocking=True))
        self._pairs_per_token = pairs / tokens.clamp(min=1)
        super().take_step(step)

    def plain_losses(self, step: PlainStep) -> Iterator[tuple[Loss, float]]:
        pairs, tokens = self._count(step.micro_batches).tolist()
        self._pairs_per_token = pairs / max(tokens, 1)
        return super().plain_losses(step)

    def to_device(self, batch: Any, device: torch.device) -> Any:
        moved = super().to_device(self._with_prompts_scored(batch), device)
        return moved | {"reply_targets": targets_of(CausalLM.to_device(self, batch, device))}

    def loss(self, batch: Mapping[str, Any], samples: int) -> Loss:
        loss = super().loss(batch, samples)
        nll_B, tokens_B = loss.rows
        metrics = {**loss.metrics, "nll_loss": (nll_B.detach().sum(), tokens_B.sum())}
        rows = (loss.total.detach() / loss.units).expand_as(nll_B), nll_B.detach(), tokens_B
        return Loss(loss.total + self._pairs_per_token * nll_B.sum(), loss.units, metrics, rows)

    def score(self, *rows: Tensor) -> Mapping[str, float]:
        of_pairs, nll, tokens = (row.double() for row in rows)
        return {"loss": (of_pairs.mean() + nll.sum() / tokens.sum()).item()}

    def _compare(self, ratios_BT: Tensor, is_scored_BT: Tensor, batch: Mapping[str, Any]) -> Loss:
        # A certain reply would have endless odds.
        means = self._means(ratios_BT, batch["reply_targets"] != IGNORED).clamp(max=-1e-12)
        chosen, rejected = means - (-means.expm1()).log()
        loss = preference_loss(-self._beta * F.logsigmoid(chosen - rejected), *self._beta * means)
        return loss._replace(rows=(-self._sums(ratios_BT)[0], self._sums(is_scored_BT)[0]))

    def _count(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """Their pairs, and the targets of their chosen chats."""
        batches = [self._with_prompts_scored(micro.data) for micro in micro_batches if micro.samples]
        chosen = [batch["targets"].chunk(2)[0] != IGNORED for batch in batches]
        return torch.tensor([sum(map(len, chosen)), sum(int(each.sum()) for each in chosen)])

    def _with_prompts_scored(self, batch: Any) -> dict[str, Any]:
        """On the host. In a chosen row, every token up to the reply's last becomes a target."""
        self._require_pairs(batch)
        targets_BT = targets_of(batch)
        is_wanted_BT = (targets_BT != IGNORED).flip(1).cumsum(1).flip(1) > 0
        is_wanted_BT[len(targets_BT) // 2 :] = False
        if "attention_mask" in batch:
            is_wanted_BT &= batch["attention_mask"] != 0
        targets_BT = targets_BT.where(~is_wanted_BT | (targets_BT != IGNORED), batch["input_ids"].roll(-1, 1))
        scored = (targets_BT != IGNORED).flatten().nonzero().flatten()
        return {**batch, "targets": targets_BT, "scored": scored}


def preference_loss(losses: Tensor, chosen: Tensor, rejected: Tensor) -> Loss:
    """From each pair's loss, and its two rewards."""
    sums = {
        "reward_margin": chosen - rejected,
        "reward_accuracy": chosen > rejected,
        "reward_chosen": chosen,
        "reward_rejected": rejected,
    }
    pairs = len(losses)
    return Loss(losses.sum(), pairs, {name: (values.detach().sum(), pairs) for name, values in sums.items()})


def _in_rows(values_N: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
    shape = batch["input_ids"].shape
    if "scored" in batch:
        values_N = values_N.new_zeros(shape.numel()).index_put((batch["scored"],), values_N)
    return values_N.view(shape)
