"""Moved."""

from shardtrain.config.schema.steering import SpikesConfig, StepRange

__all__ = ["SpikesConfig", "StepRange"]
