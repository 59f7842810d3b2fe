"""Moved."""

from shardtrain.update.routes import Chunk, assign_buckets, cut_chunks

__all__ = ["Chunk", "assign_buckets", "cut_chunks"]
