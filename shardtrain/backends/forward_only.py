"""The engine of a model that is not trained: DPO's reference, or a teacher."""

import torch
from torch import Tensor

from shardtrain.backends.base import Engine
from shardtrain.backends.objective import Objective
from shardtrain.backends.precision import keep_norms_in_fp32
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.distributed.mesh import Mesh
from shardtrain.distributed.shard import Shard
from shardtrain.weights.blueprint import Blueprint


def frozen_config(config: BackendConfig, is_reference: bool) -> BackendConfig:
    """The recipe's `backend`, less what serves only a backward pass or names the trained model's layers."""
    changes = {"activation_checkpointing": False, "reshard_after_forward": True}
    return config.model_copy(update=changes if is_reference else changes | {"blocks": None})


class WholeFrozenBackend(Engine):
    """Every rank holds all of it, in the type that the trained model has in its passes."""

    def __init__(self, objective: Objective, blueprint: Blueprint, mesh: Mesh, config: BackendConfig) -> None:
        super().__init__(objective, mesh, sharded=False)
        dtype = objective.dtype if config.zero_stage else torch.float32
        if dtype != torch.float32:
            keep_norms_in_fp32(objective.model, mesh.world.device)
        blueprint.fill(objective.parameters(), mesh.world.device, dtype, mesh.in_step)
        self.shards, self._engine = [], objective

    def gradients(self) -> list[Shard]:
        return []

    def _backward(self, weighted: Tensor, unused: set[str], last: bool) -> None:
        weighted.backward()

    def _publish(self) -> None:
        pass
