"""Moved."""

from shardtrain.config.checks.across_sections import sync_problems

__all__ = ["sync_problems"]
