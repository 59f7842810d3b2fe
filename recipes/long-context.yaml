# Fine-tune every weight of a 4B chat model on conversations of up to 262,144 tokens, on one node of H100s.
#   shardtrain check-config recipes/long-context.yaml --world-size 8 --gpu-memory 80GB
model:
  hf: Qwen/Qwen3-4B-Instruct-2507

data:
  format: chat
  train: hf:zai-org/LongAlign-10k
  eval_fraction: 0.01
  seq_len: 262144
  pack: true

batch:
  train_batch_size: 4
  micro_batch_size: 1

backend:
  name: fsdp
  context_parallel: 8  # 32,768 tokens on each GPU
  precision: bf16
  activation_checkpointing: true

optimizer:
  name: adamw
  lr: 2e-5

schedule:
  name: cosine
  warmup_steps: 10

train:
  epochs: 2
  max_grad_norm: 1.0
  checkpoint_every: 50
  keep_checkpoints: 2
