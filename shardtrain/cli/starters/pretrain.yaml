# Pretrain a small Qwen3 on text. Nothing is downloaded.
# It needs the hf extra. In shardtrain's source folder: pip install '.[hf]'
#
#   shardtrain check-config recipe.yaml --world-size 8    what it means on 8 ranks
#   shardtrain run recipe.yaml optimizer.name=shampoo     any key can be overridden
#
# `shardtrain schema --markdown` lists every key.

output_dir: runs/pretrain

model:
  architecture: qwen3           # any transformers model type; `name: gpt` needs no extra
  args:                         # its config; the vocabulary comes from the data
    hidden_size: 96
    intermediate_size: 256
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
    head_dim: 24

data:
  format: text
  train: builtin:python-stdlib  # yours: a path, glob or list, such as corpus/*.txt
  eval_fraction: 0.005          # or `eval:` and held-out files
  seq_len: 96
  tokenizer: bytes              # or a hub id, or a folder

batch:
  train_batch_size: 16          # samples in one optimizer step, over all ranks
  micro_batch_size: fit         # samples in one pass on one rank: as many as memory allows

backend:
  name: auto                    # the quickest that fits; or ddp, fsdp or deepspeed: all train the same weights
  precision: auto               # bf16 on a GPU that has it, else fp32

optimizer:
  name: adamw                   # adamw, sgd, shampoo, soap, muon or demo
  lr: 3e-3
  weight_decay: 0.1

schedule:
  name: cosine                  # constant, cosine, linear or wsd
  warmup_steps: 20

train:
  steps: 300                    # or `epochs`
  max_grad_norm: 1.0
  eval_every: 100
  checkpoint_every: 100         # running the same command again resumes
