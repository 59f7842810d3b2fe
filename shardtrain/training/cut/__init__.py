"""What can make a result depend on how a batch is cut: finding it, and undoing it where that can be done."""
