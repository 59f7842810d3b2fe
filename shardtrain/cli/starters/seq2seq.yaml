# Fine-tune an encoder-decoder to write one text from another.
# The first run downloads the model (240 MB).
# It needs the hf extra. In shardtrain's source folder: pip install '.[hf]'
#
#   shardtrain run recipe.yaml
#
# `shardtrain schema --markdown` lists every key.

output_dir: runs/seq2seq

model:
  hf: google-t5/t5-small        # a hub id or a folder

data:
  format: pairs
  train: pairs.jsonl            # a line is {"source": "...", "target": "..."}; or .csv or .parquet
  source_prefix: "answer: "     # T5 is told its job before each source
  eval_fraction: 0.2            # or `eval:` and held-out files
  # seq_len: 512                # cuts longer rows, to save memory; by default they stay whole

batch:
  train_batch_size: 8           # samples in one optimizer step, over all ranks
  micro_batch_size: 4           # samples in one pass on one rank; dropout is drawn for each pass

backend:
  name: ddp                     # ddp, fsdp or deepspeed: all train the same weights

optimizer:
  name: adamw
  lr: 1e-3

schedule:
  name: linear
  warmup_steps: 2

train:
  steps: 20                     # enough to see it work on a CPU; use `epochs` for real data
  eval_every: 10
  max_grad_norm: 1.0
