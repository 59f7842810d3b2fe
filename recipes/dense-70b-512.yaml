# The 70B model on 64 nodes of 8 H100s. Its tensors are split inside each node, so less crosses the network.
#   shardtrain check-config recipes/dense-70b-512.yaml --world-size 512 --nodes 64 --gpu-memory 80GB
extends: dense-70b.yaml

batch:
  micro_batch_size: 8

backend:
  tensor_parallel: 8
