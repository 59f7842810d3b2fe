"""Weights that are read only as they are needed: from a seed, from files or from a checkpoint."""
