"""The engines. A backend runs forward and backward passes and exposes shards; it knows no optimizer."""
