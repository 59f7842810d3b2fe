"""Moved."""

from shardtrain.hf.sentence import pooled

__all__ = ["pooled"]
