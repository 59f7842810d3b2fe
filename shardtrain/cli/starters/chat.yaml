# Train on conversations. The loss counts the assistant's replies only.
#
#   shardtrain run recipe.yaml
#
# `shardtrain schema --markdown` lists every key.

output_dir: runs/chat

model:
  name: gpt                     # to fine-tune, replace both keys with `hf: ORG/NAME` and lower the rate
  args: {dim: 64, layers: 2, heads: 4}

data:
  format: chat
  train: chats.jsonl            # a line is {"messages": [{"role": "user", "content": "..."}, ...]}
  eval_fraction: 0.1            # or `eval:` and held-out files
  # seq_len: 512                # cuts longer rows, to save memory; by default they stay whole
  pack: false                   # true fills each sample with several chats, to waste less on padding

batch:
  train_batch_size: 16          # samples in one optimizer step, over all ranks
  micro_batch_size: fit         # samples in one pass on one rank: as many as memory allows

backend:
  name: auto                    # the quickest that fits; or ddp, fsdp or deepspeed: all train the same weights

optimizer:
  name: adamw
  lr: 3e-3

schedule:
  name: cosine
  warmup_steps: 10

train:
  epochs: 30                    # the sample data is tiny; 1 to 3 suit real data
  max_grad_norm: 1.0
  eval_every: 50
