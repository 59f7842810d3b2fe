"""Starting from the weights of an earlier run."""
