# Fine-tune a pretrained model on conversations, with low-rank adapters over 4-bit weights.
# With these settings, a model of 8B parameters fits a card of 8 GB. The first run downloads this one (270 MB).
# It needs the hf extra, and on a GPU the qlora one. In shardtrain's source folder: pip install '.[hf,qlora]'
#
#   shardtrain run recipe.yaml
#   shardtrain check-config recipe.yaml model.hf=YOUR/MODEL --gpu-memory 8GB
#
# `shardtrain schema --markdown` lists every key.

output_dir: runs/qlora

model:
  hf: HuggingFaceTB/SmolLM2-135M-Instruct   # a hub id or a folder; it may be in bitsandbytes' 4 bits already
  quantize: nf4                             # the frozen linear layers; remove this to keep them in 16 bits
  lora:
    r: 16
    alpha: 32
    target_modules: all-linear

data:
  format: chat
  train: chats.jsonl            # a line is {"messages": [{"role": "user", "content": "..."}, ...]}
  eval_fraction: 0.1            # or `eval:` and held-out files
  # seq_len: 2048               # cuts longer rows, to save memory; by default they stay whole

batch:
  train_batch_size: 4           # samples in one optimizer step, over all ranks
  micro_batch_size: fit         # samples in one pass on one rank: as many as memory allows

backend:
  name: auto                    # it recomputes, and uses host memory, only as far as it must

optimizer:
  name: adamw                   # adamw_8bit keeps a quarter of the state
  lr: 5e-4

schedule:
  name: linear
  warmup_steps: 2

train:
  steps: 10                     # enough to see it work on a CPU; use `epochs` for real data
  max_grad_norm: 1.0
