"""A run whose replicas train on their own between two syncs."""
