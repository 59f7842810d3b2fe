# DeMo: two replicas that exchange a few DCT coefficients in place of their gradients.
#   shardtrain run recipes/demo.yaml --nproc 2
extends: default.yaml

backend:
  replicas: 2

optimizer:
  name: demo
  lr: 2e-3
  compression_decay: 0.99
  compression_topk: 32
  compression_chunk: 64
