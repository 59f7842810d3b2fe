"""Moved."""

from shardtrain.config.splits import resolve_replicas, slow_link_warnings

__all__ = ["resolve_replicas", "slow_link_warnings"]
