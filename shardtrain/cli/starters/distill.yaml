# Train a small model on a larger one's predictions.
# The first run downloads the teacher (270 MB).
# It needs the hf extra. In shardtrain's source folder: pip install '.[hf]'
#
#   shardtrain run recipe.yaml
#
# `shardtrain schema --markdown` lists every key.

output_dir: runs/distill

model:
  architecture: llama           # new weights; or `hf: ORG/NAME`, a smaller model of the teacher's family
  args:
    hidden_size: 64
    intermediate_size: 256
    num_hidden_layers: 2
    num_attention_heads: 4
    tie_word_embeddings: true

task:
  name: distill
  teacher: HuggingFaceTB/SmolLM2-135M-Instruct   # a hub id or a folder, such as an earlier run's final/
  temperature: 1.0              # higher ones give more weight to the teacher's second thoughts
  alpha: 0.5                    # the divergence's share of the loss; the rest is the next-token loss

data:
  format: chat                  # or text
  train: chats.jsonl            # a line is {"messages": [{"role": "user", "content": "..."}, ...]}
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct   # both models must read the same tokens
  eval_fraction: 0.1            # or `eval:` and held-out files
  seq_len: 128

batch:
  train_batch_size: 4           # samples in one optimizer step, over all ranks
  micro_batch_size: fit         # samples in one pass on one rank: as many as memory allows

backend:
  name: auto                    # the quickest that fits; or ddp, fsdp or deepspeed: all train the same weights

optimizer:
  name: adamw
  lr: 1e-2

schedule:
  name: linear
  warmup_steps: 2

train:
  steps: 20                     # enough to see it work on a CPU; use `epochs` for real data
  max_grad_norm: 1.0
