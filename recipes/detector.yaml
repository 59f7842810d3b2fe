# Your own model, loss, dataset and collate function: a small one-stage detector, in detector.py.
#   shardtrain run recipes/detector.yaml data.args.root=bccd --nproc 2
model:
  factory: detector.py:Detector
  args: {classes: 3}
  loss: detector.py:loss

data:
  factory: detector.py:Boxes
  args: {root: bccd}
  collate: detector.py:collate

batch:
  train_batch_size: 8

backend:
  name: deepspeed
  stage: 2
  precision: bf16

optimizer:
  name: shampoo

schedule:
  name: cosine
  warmup_steps: 5

train:
  steps: 60
  max_grad_norm: 5.0
  eval_every: 15
