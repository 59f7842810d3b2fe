# Pretrain a dense model of 1.1B parameters on 10B tokens, on one H100 or a node of them.
#   shardtrain check-config recipes/dense-1b.yaml --world-size 8 --gpu-memory 80GB
model:
  architecture: llama
  args:
    hidden_size: 2048
    intermediate_size: 8192
    num_hidden_layers: 16
    num_attention_heads: 16
    num_key_value_heads: 4
    max_position_embeddings: 2048
    rope_theta: 500000.0
    tie_word_embeddings: true

data:
  format: text
  train: hf:HuggingFaceFW/fineweb-edu:sample-10BT:train
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct  # 49,152 tokens
  eval_fraction: 0.0005
  seq_len: 2048

batch:
  train_batch_size: 256
  micro_batch_size: 8

backend:
  name: ddp
  precision: bf16
  compile: true

optimizer:
  name: adamw
  lr: 6e-4
  betas: [0.9, 0.95]
  weight_decay: 0.1

schedule:
  name: wsd
  warmup_steps: 500

train:
  steps: 19000
  max_grad_norm: 1.0
  eval_every: 1000
  checkpoint_every: 1000
  keep_checkpoints: 3
