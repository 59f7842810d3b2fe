"""Moved."""

from shardtrain.reporting.throughput import TokenFlops, attended_length

__all__ = ["TokenFlops", "attended_length"]
