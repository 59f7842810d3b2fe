# Fine-tune a pretrained model on conversations, with low-rank adapters.
# The first run downloads the model (270 MB).
# It needs the hf extra. In shardtrain's source folder: pip install '.[hf]'
#
#   shardtrain run recipe.yaml
#
# `shardtrain schema --markdown` lists every key.

output_dir: runs/lora

model:
  hf: HuggingFaceTB/SmolLM2-135M-Instruct   # a hub id or a folder; its tokenizer and chat template are used
  lora:                                     # remove this block to train every weight
    r: 8
    alpha: 16
    target_modules: all-linear

data:
  format: chat
  train: chats.jsonl            # a line is {"messages": [{"role": "user", "content": "..."}, ...]}
  eval_fraction: 0.1            # or `eval:` and held-out files
  # seq_len: 512                # cuts longer rows, to save memory; by default they stay whole

batch:
  train_batch_size: 4           # samples in one optimizer step, over all ranks
  micro_batch_size: fit         # samples in one pass on one rank: as many as memory allows

backend:
  name: auto                    # the quickest that fits; or ddp, fsdp or deepspeed: all train the same weights

optimizer:
  name: adamw
  lr: 1e-3

schedule:
  name: linear
  warmup_steps: 2

train:
  steps: 10                     # enough to see it work on a CPU; use `epochs` for real data
  max_grad_norm: 1.0
