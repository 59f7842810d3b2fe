"""What a reference or a teacher adds to a job."""

from dataclasses import dataclass
from typing import Any

import torch

from shardtrain.backends.base import call_inside
from shardtrain.backends.forward_only import frozen_config
from shardtrain.backends.objective import Objective
from shardtrain.config.schema.backend import BackendConfig

FP32 = 4


@dataclass(frozen=True)
class FrozenSize:
    elements: int = 0
    gathered: int = 0  # those that a sharded engine holds whole at once

    def weights(self, backend: BackendConfig, shards: int, width: int) -> int:
        if backend.gathers_weights:
            return FP32 * self.elements // shards
        return (width if backend.zero_stage else FP32) * self.elements

    def buffers(self, backend: BackendConfig, width: int) -> int:
        return 2 * width * self.gathered if backend.gathers_weights else 0

    def sent(self, backend: BackendConfig, shards: int, width: int, passes: int) -> int:
        return passes * width * self.elements * (shards - 1) // shards if backend.gathers_weights else 0


def include_frozen(objective: Objective, backend: BackendConfig) -> FrozenSize:
    """Makes it a part of `objective`, so that its passes count among the activations."""
    if (frozen := objective.task.frozen) is None:
        return FrozenSize()
    config = frozen_config(backend, frozen.role == "reference")
    objective.frozen = own = Objective(frozen, config, torch.device("cpu"))
    frozen.engine, frozen.is_sharded = _NoEngine(own), backend.gathers_weights
    return FrozenSize(sum(map(torch.numel, own.parameters())), own.gathered_elements())


@dataclass(frozen=True)
class _NoEngine:
    objective: Objective

    def call(self, function: Any, batch: Any, samples: int) -> Any:
        return call_inside(self.objective, function, batch, samples)
