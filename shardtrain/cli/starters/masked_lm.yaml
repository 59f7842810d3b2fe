# Adapt a pretrained encoder to your texts, by predicting hidden tokens.
# The first run downloads the model (270 MB).
# It needs the hf extra. In shardtrain's source folder: pip install '.[hf]'
#
#   shardtrain run recipe.yaml
#
# `shardtrain schema --markdown` lists every key.

output_dir: runs/masked_lm

model:
  hf: distilbert/distilbert-base-uncased    # a hub id or a folder

task:
  name: masked_lm
  mask_probability: 0.15        # every epoch draws new masks

data:
  format: text
  train: reviews.csv            # or a folder of .txt files
  eval_fraction: 0.2            # or `eval:` and held-out files
  seq_len: 32                   # tokens in a sample; real data wants 128 to 512

batch:
  train_batch_size: 8           # samples in one optimizer step, over all ranks
  micro_batch_size: 4           # samples in one pass on one rank; dropout is drawn for each pass

backend:
  name: ddp                     # ddp, fsdp or deepspeed: all train the same weights

optimizer:
  name: adamw
  lr: 5e-5

schedule:
  name: linear
  warmup_steps: 2

train:
  steps: 20                     # enough to see it work on a CPU; use `epochs` for real data
  eval_every: 10
  max_grad_norm: 1.0
