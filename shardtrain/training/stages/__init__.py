"""Weights of an earlier run: starting from them, evaluating them, and writing text with them."""
