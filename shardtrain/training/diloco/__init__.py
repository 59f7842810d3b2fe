"""A run whose replicas train on their own between two syncs."""

from shardtrain.training.diloco.sync_points import choose_sync_points

__all__ = ["choose_sync_points"]
