# Shampoo under DeepSpeed ZeRO-2 in bf16, on a convnet whose first convolution is 64×3×3×3.
# Handed to the engine, Shampoo would get one flat buffer and fail to reshape it.
#   shardtrain run recipes/digits.yaml data.args.path=digits.npz --nproc 2
model:
  name: convnet
  args: {width: 64, stages: 1}

data:
  factory: digits.py:dataset
  args: {path: digits.npz}

batch:
  train_batch_size: 64

backend:
  name: deepspeed
  stage: 2
  precision: bf16

optimizer:
  name: shampoo

schedule:
  name: cosine
  warmup_steps: 10

train:
  epochs: 5
