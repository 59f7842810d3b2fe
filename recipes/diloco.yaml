# DiLoCo: two replicas that train on their own, and agree once in 10 steps, in 2 bits a weight.
#   shardtrain run recipes/diloco.yaml --nproc 2
extends: default.yaml

backend:
  replicas: 2

optimizer:
  name: muon
  lr: 0.015

sync:
  name: diloco
  every: 10
  lr: 0.8
  momentum: 0.5
  compression_bits: 2
