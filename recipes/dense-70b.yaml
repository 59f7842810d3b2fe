# A dense model with the layers of Llama 3 70B, sharded over 32 H100s or more.
#   shardtrain check-config recipes/dense-70b.yaml --world-size 512 --gpu-memory 80GB
extends: dense-8b.yaml

model:
  args:
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64

data:
  train: hf:HuggingFaceFW/fineweb-edu:sample-350BT:train
  eval_fraction: 0.00002

batch:
  train_batch_size: 2048
  micro_batch_size: 2

backend:
  activation_checkpointing: true

optimizer:
  lr: 1.5e-4

train:
  steps: 41000
  checkpoint_every: 250
