# Pretrain a mixture of experts with the layers of Qwen3-30B-A3B, with Muon, on two nodes of H100s or more.
#   shardtrain check-config recipes/moe-30b.yaml --world-size 64 --nodes 8 --gpu-memory 80GB
model:
  architecture: qwen3_moe
  args:
    hidden_size: 2048
    num_hidden_layers: 48
    num_attention_heads: 32
    num_key_value_heads: 4
    head_dim: 128
    num_experts: 128
    num_experts_per_tok: 8
    moe_intermediate_size: 768
    norm_topk_prob: true
    output_router_logits: true  # adds the loss that balances the experts
    router_aux_loss_coef: 0.001
    max_position_embeddings: 4096
    rope_theta: 1000000.0

data:
  format: text
  train: hf:HuggingFaceFW/fineweb-edu:sample-350BT:train
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct  # 49,152 tokens
  eval_fraction: 0.00002
  seq_len: 4096

batch:
  train_batch_size: 1024
  micro_batch_size: 4

backend:
  name: fsdp
  expert_parallel: 8  # 16 experts of each layer on a GPU; tokens do not leave their node
  precision: bf16
  activation_checkpointing: true

optimizer:
  name: muon
  lr: 4e-4
  adjust_lr_fn: match_rms_adamw
  weight_decay: 0.1

schedule:
  name: wsd
  warmup_steps: 2000

train:
  steps: 82000
  max_grad_norm: 1.0
  eval_every: 1000
  checkpoint_every: 500
  keep_checkpoints: 3
