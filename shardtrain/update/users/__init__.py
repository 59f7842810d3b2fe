"""What it takes to run an optimizer that was written for one process, and that knows nothing of us."""
