"""Checkpoints in one format for every backend, rank count and optimizer. See docs/checkpoints.md."""
