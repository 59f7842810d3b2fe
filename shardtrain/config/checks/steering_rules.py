"""Moved."""

from shardtrain.config.checks.across_sections import steering_problems

__all__ = ["steering_problems"]
