"""A run from start to end. It names no engine and no optimizer."""
