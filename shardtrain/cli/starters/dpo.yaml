# Teach a model to prefer some replies to others, by direct preference optimization.
#
#   shardtrain run recipe.yaml
#
# `shardtrain schema --markdown` lists every key.

output_dir: runs/dpo

model:
  name: gpt                     # for real work, replace both keys with `hf: ORG/NAME` of a chat model
  args: {dim: 64, layers: 2, heads: 4}

task:
  name: dpo                     # its reference is a frozen copy of the starting weights
  beta: 0.1                     # the higher, the nearer the model stays to them
  loss_type: sigmoid            # or ipo; simpo and orpo need no reference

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
  lr: 1e-3                      # about 1e-6 for a pretrained model, or 1e-5 with LoRA

schedule:
  name: cosine
  warmup_steps: 5

train:
  epochs: 10                    # the sample data is tiny; 1 suits real data
  max_grad_norm: 1.0
  eval_every: 20
