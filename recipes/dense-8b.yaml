# A dense model with the layers of Llama 3 8B, sharded over one node of H100s or many.
#   shardtrain check-config recipes/dense-8b.yaml --world-size 64 --gpu-memory 80GB
extends: dense-1b.yaml

model:
  args:
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    max_position_embeddings: 4096
    tie_word_embeddings: false

data:
  train: hf:HuggingFaceFW/fineweb-edu:sample-100BT:train
  eval_fraction: 0.00005
  seq_len: 4096

batch:
  train_batch_size: 1024
  micro_batch_size: 1

backend:
  name: fsdp

optimizer:
  lr: 3e-4

schedule:
  warmup_steps: 2000

train:
  steps: 23000
