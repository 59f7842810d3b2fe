"""Tensor operations that our models and transformers' share."""
