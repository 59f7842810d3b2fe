"""Trials of a model before it trains."""
