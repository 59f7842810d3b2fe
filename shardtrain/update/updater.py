"""One optimizer step: normalise, clip, and step or skip, with every rank coming to the same decision."""

import math
from dataclasses import dataclass
from statistics import fmean

import torch

from shardtrain.config.schema.backend import BackendConfig
from shardtrain.config.schema.optimizer import DeMoConfig, OptimizerConfig
from shardtrain.config.schema.sync import SyncConfig
from shardtrain.distributed.mesh import Mesh
from shardtrain.distributed.shard import Shard
from shardtrain.stopwatch import Stopwatch
from shardtrain.update.agreement import Agreement, ThroughOptimizer
from shardtrain.update.diloco import DiLoCo
from shardtrain.update.exchange import OwnerExchange
from shardtrain.update.groups import Options
from shardtrain.update.local_optimizer import LocalOptimizer
from shardtrain.update.loss_scale import LossScale
from shardtrain.update.methods import Method, choose_method
from shardtrain.update.statistics import Statistics, means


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

    def step(self, idle: set[str], lr_scale: float, stopwatch: Stopwatch) -> None:
        for optimizer in self.optimizers:
            optimizer.step([None if shard.name in idle else shard.grad for shard in self._shards], lr_scale)
        stopwatch.lap("optimizer")


class Updater:
    def __init__(
        self,
        shards: list[Shard],
        options: dict[str, Options],
        mesh: Mesh,
        dtype: torch.dtype,
        *,
        optimizer: OptimizerConfig,
        backend: BackendConfig,
        sync: SyncConfig,
        max_grad_norm: float | None,
        expected_count: int,
    ) -> None:
        """`expected_count`: about what the loss's counts add up to in a step, over all ranks."""
        self._mesh = mesh
        self._max_norm = max_grad_norm
        is_fp16 = dtype == torch.float16
        self.loss_scale = LossScale(backend.loss_scale if is_fp16 else 1.0, dynamic=is_fp16)
        # The true count is known only after the passes. Dividing by a guess keeps fp16 in range, and
        # spares a pass over the gradients whenever the guess is right.
        self._expected_count = expected_count / mesh.dp_outer.size

        on_gpu = mesh.world.device.type == "cuda" and backend.offload == "none"
        fast_bf16 = on_gpu and dtype != torch.float32
        self.agreement = ThroughOptimizer(mesh) if isinstance(optimizer, DeMoConfig) else Agreement()
        if sync.name is not None:
            self.agreement = DiLoCo(shards, sync, mesh, backend.exchange_bucket_mb)
        self.method = method = choose_method(optimizer, fast_bf16, **self.agreement.optimizer_arguments())
        self._stepper = (
            InPlace(shards, options, method)
            if method.needs == "elements"
            else OwnerExchange(shards, options, method, mesh, backend.exchange_bucket_mb)
        )
        self.optimizers = self._stepper.optimizers
        rates = mesh.world.everyone.gather([local.default_lr for local in self.optimizers])
        self._lr = next(rate for of_rank in rates for rate in of_rank)

    @property
    def loss_weight(self) -> float:
        """What a pass multiplies its total by. Engines average over the ranks, where a sum is wanted."""
        return self.loss_scale.value * self._mesh.dims.dp / self._expected_count

    def step(self, shards: list[Shard], sums: Statistics, lr_scale: float, stopwatch: Stopwatch) -> Outcome:
        corrections = [self._expected_count / (self.loss_scale.value * (count or 1)) for count in sums.counts]
        norms = [math.sqrt(square) * fix for square, fix in zip(sums.squares, corrections, strict=True)]
        loss = sum(sums.totals) / (sum(sums.counts) or 1)
        skipped = not all(map(math.isfinite, (loss, *norms)))
        if skipped:
            self.loss_scale.record_skipped_step(math.isfinite(loss))
        else:
            self.loss_scale.record_good_step()
            clip = min(1.0, self._max_norm / (norms[sums.own] + 1e-6)) if self._max_norm else 1.0
            _scale_gradients(shards, corrections[sums.own] * clip)
            stopwatch.lap("optimizer")
            self._stepper.step(sums.idle, lr_scale, stopwatch)
        lr = None if self._lr is None else self._lr * lr_scale
        return Outcome(loss, fmean(norms), lr, sums.samples, sums.tokens, skipped, means(sums.metrics))

    def reload_weights(self) -> None:
        """After a write to the shards that is to last."""
        if isinstance(self._stepper, OwnerExchange):
            self._stepper.reload_weights()

    def start_again(self) -> None:
        """For a replica that has been given other weights, after its own diverged."""
        self.loss_scale.hopeless_steps = 0
        for optimizer in self.optimizers:
            optimizer.start_again()

    def bytes_between_replicas(self, skipped: bool = False) -> int | None:
        return self.agreement.bytes_sent(self.optimizers, skipped)


def _scale_gradients(shards: list[Shard], factor: float) -> None:
    for shard in shards:
        if shard.grad is None:  # unused here, but another replica or another rank's range may need it
            shard.grad = torch.zeros_like(shard.weight)
    if factor != 1.0:
        torch._foreach_mul_([shard.grad for shard in shards if shard.grad is not None], factor)
