# chat.yaml with low-rank adapters. final/ holds the adapter; this folds it into the model:
#   shardtrain export runs/lora merged --merge
extends: chat.yaml

model:
  lora: {r: 16, alpha: 32}

optimizer:
  lr: 5e-4
