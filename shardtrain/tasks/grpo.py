"""Group relative policy optimization."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.config.plan import Plan
from shardtrain.config.schema.recipe import Recipe
from shardtrain.data.formats.prompts import Prompt, PromptFormat
from shardtrain.data.sources import Data
from shardtrain.errors import UserError
from shardtrain.losses.logits import Logits
from shardtrain.losses.token_scores import token_scores
from shardtrain.sampling.peers import Peers
from shardtrain.sampling.rollouts import Rollout
from shardtrain.seeds import derive_seed
from shardtrain.tasks.base import Loss, Step, Sum
from shardtrain.tasks.on_policy import OnPolicy, Sums, rows_of, sampling_sums
from shardtrain.tasks.reference_model import Frozen
from shardtrain.tasks.rewards import PromptGroup, Rewards
from shardtrain.terminal import warn_once

STD_FLOOR = 1e-4
# Between the sampler's log-probabilities and the training pass's, on average. Rounding makes far less.
MOST_GAP_IN_FP32, MOST_GAP_IN_16_BITS = 0.02, 0.5


class GRPO(OnPolicy):
    """A token's loss is `-min(r A, clip(r) A) + beta KL`. With no frozen model, the reference is the model
    without its adapters. The held-out loss is minus the reward."""

    def __init__(self, recipe: Recipe, model: nn.Module, frozen: Frozen | None) -> None:
        super().__init__(recipe, model, frozen)
        self._loss_type = recipe.task.loss_type or "dapo"
        self.counts_tokens = self._loss_type != "grpo"
        drops = any(isinstance(each, nn.Dropout) and each.training and each.p for each in model.modules())
        self._gaps: list[tuple[Tensor, int]] | None = None if drops else []  # until they have been checked

    def prepare(self, plan: Plan, data: Data) -> None:
        super().prepare(plan, data)
        assert isinstance(data.files_format, PromptFormat)
        self.rewards = Rewards(plan.recipe, list(data.files_format.given_columns))

    def score_groups(
        self, groups: Mapping[int, tuple[Prompt, list[Rollout]]], step: int, peers: Peers
    ) -> None:
        seeded = [
            PromptGroup(*group, derive_seed(self._seed, "reward", step, n)) for n, group in groups.items()
        ]
        self.rewards.score(seeded, self.trainer_state, peers)
        for _, rollouts in groups.values():
            rewards = [each.scores["reward"] for each in rollouts if each.scores["reward"] is not None]
            mean = statistics.mean(rewards) if rewards else 0.0  # exact, so that equal rewards give zeros
            std = statistics.stdev(rewards) if len(rewards) > 1 else 0.0
            scale = std + STD_FLOOR if self.config.scale_rewards == "group" else 1
            for scores in (each.scores for each in rollouts):
                lead = 0.0 if scores["reward"] is None else scores["reward"] - mean
                scores |= {"advantage": lead / scale, "reward_std": std}

    def take_step(self, step: Step) -> None:
        super().take_step(step)
        if self._gaps is not None:
            self._require_one_policy(step)

    def batch_of(self, prompts: list[Prompt], rollouts: list[Rollout], is_fresh: bool) -> dict[str, Any]:
        """It leaves out the completions that give no gradient, and still counts them."""
        config = self.config
        unmasked = [
            n for n, each in enumerate(rollouts) if not (each.truncated and config.mask_truncated_completions)
        ]
        has_other_terms = config.beta or self._has_extra_terms
        kept = [n for n in unmasked if has_other_terms or rollouts[n].scores["advantage"]]
        trained, tokens = [rollouts[n] for n in kept], sum(len(rollouts[n].logprobs) for n in unmasked)
        per_token = [
            (each.scores["advantage"], 1 / len(each.logprobs) if self._loss_type == "grpo" else 1, logprob)
            for each in trained
            for logprob in each.logprobs
        ]
        per_completion = {"grpo": 1, "dr_grpo": config.max_completion_length}.get(self._loss_type)
        terms = {
            "per_token": torch.tensor(per_token or [(0, 0, 0)], dtype=torch.float32).T.contiguous(),
            "samples": kept or [0],
            "trained_tokens": len(per_token),
            "tokens": tokens,
            "count": per_completion * len(rollouts) if per_completion else tokens,
            "trained_count": per_completion * len(kept) if per_completion else len(per_token),
            "is_fresh": is_fresh,
            "sums": self._sums(rollouts),
        }
        return rows_of([prompts[n] for n in kept] or prompts, trained) | {"terms": terms}

    def held_out_batch_of(self, prompts: list[Prompt], rollouts: list[Rollout]) -> dict[str, Any]:
        return rows_of(prompts, ()) | {"terms": {"held_out": self._sums(rollouts)}}

    def to_device(self, batch: Any, device: torch.device) -> Any:
        moved = super().to_device(batch, device)
        if "samples" in moved and self._loss_type != "dapo":  # a completion's share does not grow with it
            moved["samples"] = [sample._replace(targets=1) for sample in moved["samples"]]
        return moved

    def loss(self, batch: Mapping[str, Any], samples: int) -> Loss:
        config, terms = self.config, batch.get("terms", {})
        if sums := terms.get("held_out"):
            total, count = sums["reward"]
            return Loss(torch.tensor(-total, dtype=torch.float64), count, sums)
        reference_N = (
            self._reference_logprobs(batch) if config.beta else None
        )  # while no activations are held
        logprobs_N, extra = self.read_logits(batch, partial(logprobs_at, config.temperature))
        if not terms:  # a trial or a trace, on made-up completions
            return self.with_extra_terms(Loss(-logprobs_N.sum(), len(logprobs_N)), extra)

        advantages_N, weights_N, sampled_N = terms["per_token"]
        is_real_N, tokens = weights_N > 0, terms["tokens"]
        metrics: dict[str, tuple[Sum, Sum]] = dict(terms["sums"])
        if terms["is_fresh"] and self._gaps is not None:
            self._gaps.append(
                (((logprobs_N.detach() - sampled_N).abs() * is_real_N).sum(), terms["trained_tokens"])
            )
        ratios_N = (logprobs_N - (logprobs_N.detach() if terms["is_fresh"] else sampled_N)).exp()
        clipped_N = ratios_N.clamp(1 - config.epsilon, 1 + (config.epsilon_high or config.epsilon))
        free_N, held_N = ratios_N * advantages_N, clipped_N * advantages_N
        losses_N = -free_N.minimum(held_N)
        if config.num_iterations > 1:
            metrics["clip_ratio/region_mean"] = (held_N < free_N).sum(), tokens
        if reference_N is not None:
            lead_N = (reference_N - logprobs_N) * is_real_N
            kl_N = (lead_N.exp() - lead_N - 1) * ratios_N
            losses_N = losses_N + config.beta * kl_N
            metrics["kl"] = kl_N.detach().sum(), tokens
        loss = Loss((losses_N * weights_N).sum(), terms["trained_count"], metrics)
        return self.with_extra_terms(loss, extra)._replace(units=terms["count"])

    @torch.no_grad()
    def _reference_logprobs(self, batch: Mapping[str, Any]) -> Tensor:
        use = partial(logprobs_at, self.config.temperature)
        if self.frozen is not None:
            return self.frozen.consult(batch.get("frozen", batch), use)
        with self.model.disable_adapter():
            return self.read_logits(batch, use)[0]

    def _sums(self, rollouts: Sequence[Rollout]) -> Sums:
        values: dict[str, list[float]] = defaultdict(list, reward=[])
        for scores in (each.scores for each in rollouts):
            named = {f"rewards/{name}/mean": value for name, value in scores["rewards"].items()}
            std = scores["reward_std"]
            for name, value in {"reward": scores["reward"], **named, "reward_std": std}.items():
                values[name] += [] if value is None else [value]
            values["frac_reward_zero_std"].append(not std)
            for name, logged in scores.get("metrics", {}).items():
                values[name] += logged
        sums: Sums = {name: (float(sum(each)), len(each)) for name, each in values.items()}
        return sums | sampling_sums(rollouts, bool(self.config.tools))

    def _require_one_policy(self, step: Step) -> None:
        """In the first step that trains on any token. A model's cache may be wrong in ways of its own."""
        assert self._gaps is not None
        own = sum(float(gap) for gap, _ in self._gaps), sum(tokens for _, tokens in self._gaps)
        total, tokens = map(sum, zip(*Peers(step.mesh).gather(own), strict=True))
        self._gaps = None if tokens else []
        if not tokens:
            warn_once(
                f"Step {step.number} teaches nothing: the completions of each prompt all had one reward, "
                "or were cut and masked. If that goes on, the model needs a reward that it can earn."
            )
        elif total / tokens > (MOST_GAP_IN_FP32 if step.dtype == torch.float32 else MOST_GAP_IN_16_BITS):
            raise UserError(
                f"model: a token's log-probability differs by {total / tokens:.2g} on average between "
                "sampling and training, so it would not learn from its own policy. It may keep state between "
                "calls, draw random numbers, or read later tokens."
            )


def logprobs_at(temperature: float, logits: Logits, targets_N: Tensor) -> Tensor:
    """Of the targets, under `logits / temperature`."""
    scale, cap = logits.squash
    if logits.weight_VD is None:
        logits = logits._replace(hidden_ND=logits.hidden_ND.float() / temperature)
    elif cap is None:
        logits = logits._replace(squash=logits.squash._replace(scale=scale / temperature))
    else:
        logits = logits._replace(squash=logits.squash._replace(cap=cap / temperature))
    return -token_scores(logits, targets_N)[0]
