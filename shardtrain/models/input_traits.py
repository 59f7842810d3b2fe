"""Moved."""

from shardtrain.hf.token_limits import architecture_of, declared_context

__all__ = ["architecture_of", "declared_context"]
