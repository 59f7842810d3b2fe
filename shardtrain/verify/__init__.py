"""`shardtrain verify`: the trainer on each backend, beside a plain PyTorch loop."""
