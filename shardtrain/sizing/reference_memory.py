"""What a reference, a teacher or a reward model adds to a job."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardtrain.backends.base import call_inside
from shardtrain.backends.forward_only import frozen_config
from shardtrain.backends.frozen_weights import as_held
from shardtrain.backends.objective import Objective
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.recipe import Recipe
from shardtrain.hf.reward_model import count_parameters
from shardtrain.sizing.devices import Devices
from shardtrain.sizing.trace import held_dtype


@dataclass(frozen=True)
class FrozenSize:
    elements: int = 0
    gathered: int = 0  # those that a sharded engine holds whole at once
    held: int = 0  # bytes

    def weights(self, backend: BackendConfig, shards: int) -> int:
        return self.held // shards if backend.gathers_weights else self.held

    def buffers(self, backend: BackendConfig, width: int) -> int:
        return 2 * width * self.gathered if backend.gathers_weights else 0

    def sent(self, backend: BackendConfig, shards: int, passes: int) -> int:
        return passes * self.held * (shards - 1) // shards if backend.gathers_weights else 0


def frozen_bytes(model: nn.Module) -> int:
    return sum(
        p.numel() * held_dtype(p, torch.float32).itemsize for p in model.parameters() if not p.requires_grad
    )


def reward_bytes(recipe: Recipe, devices: Devices) -> int:
    """Every rank holds each reward model whole. Their passes are of one text, between the step's own."""
    width = 2 if devices.are_gpus and devices.precision == "bf16" else 4
    return width * sum(
        count_parameters(reward.model, f"task.rewards.{index}", recipe.model.trust_remote_code)
        for index, reward in enumerate(recipe.task.rewards)
        if reward.model
    )


def include_frozen(objective: Objective, recipe: ModelConfig, backend: BackendConfig) -> FrozenSize:
    """Makes it a part of `objective`, so that its passes count among the activations."""
    if (frozen := objective.task.frozen) is None:
        return FrozenSize()
    config = frozen_config(backend, frozen.role == "reference")
    as_held(frozen.blueprint, frozen, recipe, config, host := torch.device("cpu"))
    objective.frozen = own = Objective(frozen, config, host)
    frozen.engine, frozen.is_sharded = _NoEngine(own), backend.gathers_weights
    elements = sum(shape.numel() for shape in frozen.blueprint.shapes.values())
    return FrozenSize(elements, own.gathered_elements(), frozen_bytes(own))


@dataclass(frozen=True)
class _NoEngine:
    objective: Objective

    def call(self, function: Any, batch: Any, samples: int) -> Any:
        return call_inside(self.objective, function, batch, samples)
