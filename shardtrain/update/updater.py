"""One optimizer step: normalise, clip, and step or skip, with every rank coming to the same decision."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from shardtrain.config.schema.optimizer import DeMoConfig
from shardtrain.config.schema.recipe import Recipe
from shardtrain.distributed.mesh import Mesh
from shardtrain.distributed.shard import Shard
from shardtrain.errors import UserError
from shardtrain.metric_names import SCHEDULED
from shardtrain.stopwatch import Stopwatch
from shardtrain.update.agreement import Agreement, ThroughOptimizer
from shardtrain.update.diloco import DiLoCo
from shardtrain.update.exchange import OwnerExchange
from shardtrain.update.groups import Options
from shardtrain.update.local_optimizer import LocalOptimizer
from shardtrain.update.loss_scale import LossScale, SpikeFilter
from shardtrain.update.methods import Method, choose_method
from shardtrain.update.schedule import Rates
from shardtrain.update.statistics import LayerNorms, Statistics, means
from shardtrain.update.users.trial import settle_method


@dataclass(frozen=True)
class Outcome:
    loss: float
    grad_norm: float  # before clipping; under DeMo and DiLoCo, the mean of the replicas' norms
    lr: float | None
    samples: int
    tokens: int
    skipped: bool
    metrics: dict[str, float]


class InPlace:
    """For optimizers that treat each element alone: they step the shards where they are."""

    def __init__(self, shards: list[Shard], options: dict[str, Options], method: Method) -> None:
        self._shards = [shard for shard in shards if shard.name in options and len(shard.weight)]
        self.optimizers = [LocalOptimizer(method, self._shards, options)] if self._shards else []

    def step(self, idle: set[str], rates: Rates, stopwatch: Stopwatch) -> None:
        for optimizer in self.optimizers:
            grads = [None if shard.name in idle else shard.grad for shard in self._shards]
            optimizer.step(grads, rates)
        stopwatch.lap("optimizer")

    def reload_weights(self) -> None: ...

    def publish_weights(self) -> None: ...


class Updater:
    def __init__(
        self,
        shards: list[Shard],
        options: dict[str, Options],
        mesh: Mesh,
        dtype: torch.dtype,
        recipe: Recipe,
        expected_count: int,
        attributes: Mapping[str, Mapping[str, Any]],
    ) -> None:
        """`expected_count`: about what the loss's counts add up to in a step, over all ranks."""
        optimizer, backend, spikes = recipe.optimizer, recipe.backend, recipe.train.skip_spikes
        self._mesh, self._max_norm = mesh, recipe.train.max_grad_norm
        is_fp16 = dtype == torch.float16
        self.loss_scale = LossScale(backend.loss_scale if is_fp16 else 1.0, dynamic=is_fp16)
        # The true count is known only after the passes. Dividing by a guess keeps fp16 in range, and
        # spares a pass over the gradients whenever the guess is right.
        self._expected_count = expected_count / mesh.dp_outer.size

        on_gpu = mesh.world.device.type == "cuda" and backend.offload == "none"
        fast_bf16 = on_gpu and dtype != torch.float32
        self.agreement = ThroughOptimizer(mesh) if isinstance(optimizer, DeMoConfig) else Agreement()
        if recipe.sync.name is not None:
            self.agreement = DiLoCo(shards, recipe.sync, mesh, backend.exchange_bucket_mb)
        method = choose_method(optimizer, fast_bf16, recipe.seed, **self.agreement.optimizer_arguments())
        shapes, everyone = {shard.name: shard.shape for shard in shards}, mesh.world.everyone
        device = next(shard for shard in shards if shard.trainable).weight.device
        method = replace(method, attributes=attributes)
        self.method, self.finding = settle_method(method, optimizer, shapes, options, device, everyone)
        if self.finding and self.finding.has_evaluation_weights:
            self._require_one_set_of_weights()
        self._trainable = [shard for shard in shards if shard.name in options]
        self.spikes, self.layer_norms = SpikeFilter(spikes) if spikes else None, LayerNorms(mesh)

        failure = None
        try:
            self._stepper = (
                InPlace(shards, options, self.method)
                if self.method.needs == "elements"
                else OwnerExchange(shards, options, self.method, mesh, backend.exchange_bucket_mb)
            )
        except UserError as error:  # ranks that own nothing have built nothing
            failure = error
        self.optimizers = [] if failure else self._stepper.optimizers
        reports = everyone.gather(
            (failure, [(local.default_lr, local.has_modes) for local in self.optimizers])
        )
        for error_of_rank in filter(None, (report[0] for report in reports)):
            raise failure or error_of_rank
        self._lr, self._has_modes = next(each for _, of_rank in reports for each in of_rank)

    @property
    def loss_weight(self) -> float:
        """What a pass multiplies its total by. Engines average over the ranks, where a sum is wanted."""
        return self.loss_scale.value * self._mesh.dims.dp / self._expected_count

    def step(
        self,
        shards: list[Shard],
        sums: Statistics,
        rates: Rates,
        stopwatch: Stopwatch,
        norms_of_step: int | None = None,
    ) -> Outcome:
        """`norms_of_step` asks for `layer_norms`."""
        corrections = [self._expected_count / (self.loss_scale.value * (count or 1)) for count in sums.counts]
        norms = [math.sqrt(square) * fix for square, fix in zip(sums.squares, corrections, strict=True)]
        loss, metrics = sum(sums.totals) / (sum(sums.counts) or 1), means(sums.metrics)
        skipped = not all(map(math.isfinite, (loss, *norms)))
        if skipped:
            self.loss_scale.record_skipped_step(math.isfinite(loss))
        else:
            self.loss_scale.record_good_step()
            if self.spikes and self.spikes.is_spike(fmean(norms)):
                skipped = metrics["spike"] = True
        if not skipped:
            clip = min(1.0, self._max_norm / (norms[sums.own] + 1e-6)) if self._max_norm else 1.0
            measuring = self.layer_norms.measuring
            with measuring(norms_of_step, shards, corrections[sums.own]) if norms_of_step else nullcontext():
                _scale_gradients(shards, corrections[sums.own] * clip)
                stopwatch.lap("optimizer")
                self._stepper.step(sums.idle, rates, stopwatch)
        metrics |= {SCHEDULED + key.replace("schedules.", ""): value for key, value in rates.others.items()}
        return Outcome(loss, fmean(norms), self.lr(rates), sums.samples, sums.tokens, skipped, metrics)

    def lr(self, rates: Rates) -> float | None:
        return None if self._lr is None else self._lr * rates.lr_scale

    def evaluation_weights(self) -> dict[str, Tensor]:
        """The trainable shards' values after the optimizer's `eval()`, if that changes any. All ranks ask.

        Training goes on from the very same bits, so it does not depend on how often a run evaluates or saves.
        """
        if not self._has_modes:
            return {}
        weights = [shard.weight for shard in self._trainable]
        training = [weight.clone() for weight in weights]
        for optimizer in self.optimizers:
            optimizer.set_mode("eval")
        self._stepper.publish_weights()
        differs = not all(map(_has_same_bits, weights, training))
        differs = bool(self._mesh.world.everyone.sum_(torch.tensor(int(differs))))
        found = {shard.name: shard.weight.clone() for shard in self._trainable if differs}
        for optimizer in self.optimizers:
            optimizer.set_mode("train")
        torch._foreach_copy_(weights, training)
        self.reload_weights()
        if found:
            self._require_one_set_of_weights()
        return found

    def reload_weights(self) -> None:
        """After a write to the shards that is to last."""
        self._stepper.reload_weights()

    def start_again(self) -> None:
        """For a replica that has been given other weights, after its own diverged."""
        self.loss_scale.hopeless_steps = 0
        for optimizer in self.optimizers:
            optimizer.start_again()

    def bytes_between_replicas(self, skipped: bool = False) -> int | None:
        return self.agreement.bytes_sent(self.optimizers, skipped)

    def _require_one_set_of_weights(self) -> None:
        if isinstance(self.agreement, DiLoCo):
            raise UserError(
                f"sync: {self.method.name} is evaluated at other weights than it trains, and a sync averages "
                "only those that it trains. Use an optimizer without eval(), or remove sync."
            )


def _has_same_bits(tensor: Tensor, other: Tensor) -> bool:
    return torch.equal(tensor.view(torch.int32), other.view(torch.int32))


def _scale_gradients(shards: list[Shard], factor: float) -> None:
    for shard in shards:
        if shard.grad is None:  # unused here, but another replica or another rank's range may need it
            shard.grad = torch.zeros_like(shard.weight)
    if factor != 1.0:
        torch._foreach_mul_([shard.grad for shard in shards if shard.grad is not None], factor)
