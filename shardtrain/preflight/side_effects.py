"""Moved."""

from shardtrain.models.buffers import uses_batch_statistics, written_buffers
from shardtrain.seeds import generator_states as generator_states

__all__ = ["uses_batch_statistics", "written_buffers"]
