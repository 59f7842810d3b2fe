"""The checks before training. Each returns a `Finding`, which harness.py acts on."""
