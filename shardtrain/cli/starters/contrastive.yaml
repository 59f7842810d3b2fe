# Learn embeddings for retrieval. `final/` loads in sentence-transformers.
#
#   shardtrain run recipe.yaml
#
# `shardtrain schema --markdown` lists every key.

output_dir: runs/contrastive

model:
  architecture: bert            # to fine-tune, replace both keys with
                                # `hf: sentence-transformers/all-MiniLM-L6-v2`, and lower the rate to 2e-5
  args: {hidden_size: 64, intermediate_size: 128, num_hidden_layers: 2, num_attention_heads: 4}

task:
  name: contrastive
  scale: 20                     # multiplies the cosine similarities: 1 / temperature

data:
  format: pairs
  train: retrieval.jsonl        # a line is {"anchor": "...", "positive": "...", "negatives": ["..."]}
  eval_fraction: 0.1            # or `eval:` and held-out files
  # seq_len: 512                # cuts longer rows, to save memory; by default they stay whole

batch:
  train_batch_size: 32          # each anchor is scored against the texts of all these pairs, on any ranks
  micro_batch_size: 8           # pairs in one pass on one rank; lower it to save memory

backend:
  name: ddp                     # ddp, fsdp or deepspeed: all train the same weights

optimizer:
  name: adamw
  lr: 2e-3

schedule:
  name: cosine
  warmup_steps: 10

train:
  epochs: 15                    # the sample data is tiny; 1 to 3 suit real data
  max_grad_norm: 1.0
  eval_every: 25
