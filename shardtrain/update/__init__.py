"""From gradients to new weights, written once against shards. Nothing here knows an engine."""
