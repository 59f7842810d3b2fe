"""Train a PyTorch recipe to the same weights on any backend, rank count and optimizer."""

__version__ = "0.1.0"
