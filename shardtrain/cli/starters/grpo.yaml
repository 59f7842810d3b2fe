# Reinforcement learning: the model answers each prompt several times, and learns from its better answers.
# This tiny one starts from noise, and finds out in about a minute which sound each animal makes.
#
#   shardtrain run recipe.yaml
#
# Watch `reward` rise, and read the answers in runs/grpo/completions.jsonl.
# `shardtrain schema --markdown` lists every key.

output_dir: runs/grpo

model:
  name: gpt                     # for real work, replace both keys with `hf: ORG/NAME` of a chat model
  args: {dim: 64, layers: 2, heads: 4}

task:
  name: grpo
  rewards:                      # functions as TRL takes them; their weighted sum counts
    - rewards.py:correct
    - {function: rewards.py:letters, weight: 0.1}
  num_generations: 32           # answers to each prompt; 8 suits a pretrained model
  max_completion_length: 3      # in tokens, which here are bytes
  beta: 0.03                    # holds the model near its start, so that it keeps trying other answers
  scale_rewards: none           # the default, `group`, would make much of the slightest differences

data:
  format: prompts
  train: prompts.jsonl          # a line has a `prompt`, as text or messages, and any columns for the rewards
  eval_fraction: 0.1            # or `eval:` and held-out files

batch:
  train_batch_size: 256         # answers in one optimizer step, over all ranks: 8 prompts × 32
  micro_batch_size: fit         # answers in one pass on one rank: as many as memory allows

backend:
  name: auto                    # the quickest that fits; or ddp, fsdp or deepspeed: all train the same weights

optimizer:
  name: adamw
  lr: 2e-3                      # about 1e-6 for a pretrained model, or 1e-5 with LoRA

train:
  steps: 600
  max_grad_norm: 1.0
  eval_every: 100
