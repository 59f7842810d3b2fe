"""Recipes. Nothing here imports torch.

A file is read by `files`, laid over others by `loading`, and held to `schema` by `checks`. `plan` then puts
the recipe on a number of ranks. `foreign` translates the configs of DeepSpeed and accelerate.
"""
