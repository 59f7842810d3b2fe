"""Train a PyTorch recipe to the same weights on any backend, rank count and optimizer."""

from shardtrain.api import Result, run
from shardtrain.errors import RunError, ShardtrainError, Stopped, UserError

__version__ = "0.2.0"
__all__ = ["Result", "RunError", "ShardtrainError", "Stopped", "UserError", "run"]
