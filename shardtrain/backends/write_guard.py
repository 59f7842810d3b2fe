"""Moved."""

from shardtrain.backends.guards import ReplicaWriteGuard, WriteGuard, refuse_renormalised_embeddings

__all__ = ["ReplicaWriteGuard", "WriteGuard", "refuse_renormalised_embeddings"]
