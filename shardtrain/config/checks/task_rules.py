"""Moved."""

from shardtrain.config.checks.across_sections import task_problems

__all__ = ["task_problems"]
