"""DistributedDataParallel: every rank holds all of every parameter."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from shardtrain.backends.base import Engine, keep_aliased, whole_shard
from shardtrain.backends.objective import Objective
from shardtrain.distributed.mesh import Mesh
from shardtrain.distributed.shard import Shard
from shardtrain.weights.blueprint import Blueprint


class DDPBackend(Engine):
    def __init__(self, objective: Objective, blueprint: Blueprint, mesh: Mesh) -> None:
        super().__init__(objective, mesh, sharded=False)
        device = mesh.world.device
        blueprint.fill(objective.parameters(), device, readers=mesh.in_step)
        self.shards = [whole_shard(name, p) for name, p in objective.model.named_parameters()]
        self._trainable = [shard for shard in self.shards if shard.trainable]
        self._engine = objective
        self._no_sync: Any = nullcontext
        if mesh.dp_replicate.size > 1:
            # With `find_unused_parameters`, DDP also keeps its first buckets. Otherwise it rebuilds them
            # after a step, which reorders the sums and makes a resumed run differ from an unbroken one.
            # The spare parameter saves users a warning that the flag is needless.
            objective.spare = self._spare = nn.Parameter(torch.zeros((), device=device))
            self._engine = engine = DistributedDataParallel(
                objective,
                process_group=mesh.dp_replicate.handle,
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
                init_sync=False,
            )
            engine.broadcast_buffers = False  # set here because torch 2.13 renames the argument
            # Left alone, DDP averages by a product in its first step and a quotient in later ones.
            engine.register_comm_hook(mesh.dp_replicate.handle, allreduce_hook)
            self._no_sync = engine.no_sync

    def gradients(self) -> list[Shard]:
        for shard, parameter in zip(self._trainable, self._leaves.values(), strict=True):
            keep_aliased(shard, parameter)
            shard.grad = None if parameter.grad is None else parameter.grad.view(-1)
        return self._trainable

    def _pass_context(self, last: bool) -> AbstractContextManager[Any]:
        if not last:
            return self._no_sync()
        if self._engine is not self.objective:
            self._spare.backward()  # or DDP would wait for the GPU, to learn if another rank has used it
        return nullcontext()

    def _backward(self, weighted: Tensor, unused: set[str], last: bool) -> None:
        weighted.backward()

    def _publish(self) -> None:
        if self.mesh.dp_replicate.size == 1:
            for parameter in self._leaves.values():
                parameter.grad = None
        # Gradients are views of DDP's buckets. Dropping them would have the next step hold a second set.
        elif grads := [p.grad for p in self._leaves.values() if p.grad is not None]:
            torch._foreach_zero_(grads)
