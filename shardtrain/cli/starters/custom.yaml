# Train your own model, with your own loss and data. task.py is plain PyTorch.
#
#   shardtrain run recipe.yaml
#   shardtrain verify recipe.yaml --nproc 2     compare each backend with a plain loop
#
# `shardtrain schema --markdown` lists every key.

output_dir: runs/custom

model:
  factory: task.py:build        # file.py:name, relative to this file, or package.module:name
  args: {width: 64}             # passed to build()
  loss: task.py:loss            # without it: cross-entropy on (inputs, labels)

data:
  factory: task.py:dataset
  args: {samples: 2048}         # passed to dataset(), after the split

batch:
  train_batch_size: 64          # samples in one optimizer step, over all ranks
  micro_batch_size: auto        # samples in one pass on one rank; lower it to save memory

backend:
  name: ddp                     # ddp, fsdp or deepspeed: all train the same weights

optimizer:
  name: adamw                   # or any class, such as `factory: torch.optim:Adafactor`
  lr: 1e-2

schedule:
  name: cosine
  warmup_steps: 20

train:
  epochs: 10                    # or `steps`
  eval_every: 80
