# Pretrain a byte-level GPT on your own text, in a few minutes on two cores:
#   shardtrain run recipes/pretrain.yaml data.train=tinyshakespeare.txt --nproc 2
extends: default.yaml

model:
  args: {dim: 128, layers: 4, heads: 4}

data:
  seq_len: 128
  eval_fraction: 0.1

batch:
  train_batch_size: 16

backend:
  name: fsdp

train:
  steps: 600
  eval_every: 200
  checkpoint_every: 200
