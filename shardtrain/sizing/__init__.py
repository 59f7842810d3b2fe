"""`check-config --deep`: what a job will need, from its shapes alone."""

from shardtrain.sizing.measure import size_job

__all__ = ["size_job"]
