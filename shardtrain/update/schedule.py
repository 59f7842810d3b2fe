"""The learning rate's factor, as a pure function of the optimizer step."""

import math

from shardtrain.config.schema.recipe import ScheduleConfig


def lr_scale(config: ScheduleConfig, step: int, steps: int | None) -> float:
    """For `step` from 1 to `steps`. A decay ends just after the last step, so that none has a rate of 0."""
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
