"""Moved."""

from shardtrain.backends.guards import SameGradients

__all__ = ["SameGradients"]
