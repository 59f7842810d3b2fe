# Fine-tune a pretrained model to tag words, as for named entities.
# The first run downloads the model (270 MB).
# It needs the hf extra. In shardtrain's source folder: pip install '.[hf]'
#
#   shardtrain run recipe.yaml
#
# `shardtrain schema --markdown` lists every key.

output_dir: runs/token_classification

model:
  hf: distilbert/distilbert-base-uncased    # a hub id or a folder; it gets a new head for your tags

data:
  format: tagged
  train: entities.jsonl         # a line is {"tokens": ["In", "Oslo"], "tags": ["O", "B-LOC"]}; or a CoNLL file
  eval_fraction: 0.2            # or `eval:` and held-out files
  # seq_len: 512                # cuts longer rows, to save memory; by default they stay whole

batch:
  train_batch_size: 8           # samples in one optimizer step, over all ranks
  micro_batch_size: 4           # samples in one pass on one rank; dropout is drawn for each pass

backend:
  name: ddp                     # ddp, fsdp or deepspeed: all train the same weights

optimizer:
  name: adamw
  lr: 1e-4

schedule:
  name: linear
  warmup_steps: 2

train:
  steps: 40                     # enough to see it work on a CPU; use `epochs` for real data
  eval_every: 20
  max_grad_norm: 1.0
