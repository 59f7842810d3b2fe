"""`offload: optimizer` for engines that have no such mode of their own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import torch

from shardtrain.backends.base import Backend
from shardtrain.backends.pinned import host_tensors_like
from shardtrain.distributed.shard import Shard
from shardtrain.sampling.sampler import Sampler
from shardtrain.tasks.base import Loss, Result, Sum


class HostShards:
    """Exposes copies of another backend's shards in host memory, so that the optimizer lives there."""

    def __init__(self, inner: Backend) -> None:
        self.objective, self.mesh = inner.objective, inner.mesh
        self._inner = inner
        self._on_gpu = inner.mesh.world.device.type == "cuda"
        weights = {shard.name: shard.weight for shard in inner.shards if shard.trainable}
        on_host = dict(zip(weights, host_tensors_like(list(weights.values())), strict=True))
        self.shards = [
            replace(shard, weight=on_host[shard.name].copy_(shard.weight)) if shard.trainable else shard
            for shard in inner.shards
        ]
        self._pairs = [pair for pair in zip(self.shards, inner.shards, strict=True) if pair[0].trainable]
        self._grads = host_tensors_like(list(weights.values()))

    def train_pass(self, *arguments: Any, **options: Any) -> tuple[Loss, set[str]]:
        return self._inner.train_pass(*arguments, **options)

    def call(self, function: Callable[[Any, int], Result], batch: Any, samples: int) -> Result:
        return self._inner.call(function, batch, samples)

    def write(self, function: Callable[[Sampler], Result]) -> Result:
        return self._inner.write(function)

    def gradients(self) -> list[Shard]:
        self._inner.gradients()
        for (host, device), grad in zip(self._pairs, self._grads, strict=True):
            host.grad = None if device.grad is None else grad.copy_(device.grad, non_blocking=True)
        if self._on_gpu:
            torch.cuda.synchronize()
        return [host for host, _ in self._pairs]

    def failed_checks(self) -> Sum:
        return self._inner.failed_checks()

    def refuse(self) -> NoReturn:
        self._inner.refuse()

    def commit(self) -> None:
        self._copy_to_device()
        self._inner.commit()

    def refresh(self) -> None:
        self._copy_to_device()
        self._inner.refresh()

    def _copy_to_device(self) -> None:
        for host, device in self._pairs:
            device.weight.copy_(host.weight, non_blocking=True)
