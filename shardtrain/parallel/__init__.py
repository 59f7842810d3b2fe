"""Tensor and expert parallelism: each rank computes with a part of a layer, and FSDP shards that part."""
