"""The learning rate's factor, as a pure function of the optimizer step."""

import math
from typing import Any, SupportsFloat

import torch

from shardtrain.config.schema.recipe import ScheduleConfig
from shardtrain.distributed.world import Group
from shardtrain.errors import UserError
from shardtrain.factories import blame, load_factory


def lr_scale(config: ScheduleConfig, step: int, steps: int | None) -> float:
    """For `step` from 1 to `steps`. A decay ends just after the last step, so that none has a rate of 0."""
    if config.factory is not None:
        warmup = min(1.0, step / (config.warmup_steps or 1))
        return warmup * _users_scale(config.factory, config.args, step, steps)
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    if config.name == "constant":
        return 1.0
    assert steps is not None
    decay_steps = steps - config.warmup_steps
    if config.name == "wsd":
        decay_steps = min(decay_steps, config.decay_steps or max(1, steps // 5))
    progress = max(0, step - 1 - (steps - decay_steps)) / decay_steps
    remaining = (1 + math.cos(math.pi * progress)) / 2 if config.name == "cosine" else 1 - progress
    return config.min_lr_ratio + (1 - config.min_lr_ratio) * remaining


def agreed_lr_scale(config: ScheduleConfig, step: int, steps: int | None, ranks: Group) -> float:
    """A user's function may read a clock or a file, and ranks that differ would train different models."""
    scale = lr_scale(config, step, steps)
    if config.factory is None or ranks.size == 1:
        return scale
    return ranks.broadcast_(torch.tensor(scale, dtype=torch.float64)).item()


def _users_scale(reference: str, args: dict[str, Any], step: int, steps: int | None) -> float:
    with blame("schedule.factory", reference):
        scale = load_factory(reference, "schedule.factory")(step, steps, **args)
    if not isinstance(scale, SupportsFloat) or not 0 <= float(scale) < math.inf:
        raise UserError(
            f"schedule.factory: {reference} returned {scale!r} for step {step}. "
            "It must return the factor on optimizer.lr: a finite number, 0 or more."
        )
    return float(scale)
