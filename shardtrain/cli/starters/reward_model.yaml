# Teach a model to score replies, so that it can be the reward of reinforcement learning.
# It needs the hf extra. In shardtrain's source folder: pip install '.[hf]'
#
#   shardtrain run recipe.yaml
#
# `shardtrain schema --markdown` lists every key.

output_dir: runs/reward_model

model:
  architecture: llama           # for real work, replace both keys with `hf: ORG/NAME` of a chat model
  args: {hidden_size: 64, intermediate_size: 128, num_hidden_layers: 2, num_attention_heads: 4}

task:
  name: reward_model            # the model gets a new head with one output

data:
  format: preferences
  train: preferences.jsonl      # a line has `prompt`, `chosen` and `rejected`: messages, or plain text
  eval_fraction: 0.1            # or `eval:` and held-out files
  # seq_len: 512                # cuts longer rows, to save memory; by default they stay whole

batch:
  train_batch_size: 16          # pairs in one optimizer step, over all ranks
  micro_batch_size: fit         # pairs in one pass on one rank: as many as memory allows

backend:
  name: auto                    # the quickest that fits; or ddp, fsdp or deepspeed: all train the same weights

optimizer:
  name: adamw
  lr: 1e-3                      # about 1e-5 for a pretrained model, or 1e-4 with LoRA

schedule:
  name: cosine
  warmup_steps: 5

train:
  epochs: 5                     # the sample data is tiny; 1 suits real data
  max_grad_norm: 1.0
  eval_every: 20
