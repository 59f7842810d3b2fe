# Fine-tune every weight of a chat model, sharded. Any file of `messages`, ShareGPT or Alpaca rows will do:
#   shardtrain run recipes/chat.yaml data.train=chats.jsonl --nproc 2
model:
  hf: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  format: chat
  train: hf:HuggingFaceH4/no_robots
  eval_fraction: 0.05
  seq_len: 512
  pack: true

batch:
  train_batch_size: 4
  micro_batch_size: 1

backend:
  name: fsdp

optimizer:
  name: adamw
  lr: 5e-5

schedule:
  name: linear
  warmup_steps: 3

train:
  epochs: 1
  max_grad_norm: 1.0
  checkpoint_every: 200
  keep_checkpoints: 2
