"""Recipes: their schema, loading and arithmetic. Nothing here imports torch."""
