# A 1B-parameter GPT with DeMo: FSDP shards it inside each node, and only compressed updates cross between nodes.
#   shardtrain check-config recipes/demo-1b.yaml --world-size 32 --nodes 4
model:
  name: gpt
  args: {dim: 2048, layers: 16, heads: 16, vocab_size: 50304}

data:
  format: text
  train: hf:HuggingFaceFW/fineweb-edu:sample-10BT:train
  tokenizer: openai-community/gpt2
  eval_fraction: 0.0005
  seq_len: 2048

batch:
  train_batch_size: 1024
  micro_batch_size: 8

backend:
  name: fsdp
  replicas: 4  # one on each node
  precision: bf16
  compile: true

optimizer:
  name: demo
  learning_rate: 3.0e-4
  weight_decay: 0.1
  compression_decay: 0.999
  compression_topk: 32
  compression_chunk: 64

schedule:
  name: cosine
  warmup_steps: 200
  min_lr_ratio: 0.1

train:
  steps: 4500
  max_grad_norm: 1.0
  eval_every: 500
  checkpoint_every: 250
  keep_checkpoints: 3
