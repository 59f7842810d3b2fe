"""Moved."""

from shardtrain.backends.guards import Lockstep, SameParameters

__all__ = ["Lockstep", "SameParameters"]
