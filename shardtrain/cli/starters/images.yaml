# Train an image classifier.
# It needs the vision extra. In shardtrain's source folder: pip install '.[vision]'
#
#   shardtrain run recipe.yaml
#
# `shardtrain schema --markdown` lists every key.

output_dir: runs/images

model:
  name: convnet                 # or `hf: google/vit-base-patch16-224`, without args and image_size
  args: {width: 16, stages: 2}

data:
  format: images
  train: images                 # a folder that has a folder of images for each class
  eval_fraction: 0.2            # or `eval:` and another such folder
  image_size: 32
  augment: []                   # [crop, flip] changes each training image at random

batch:
  train_batch_size: 16          # samples in one optimizer step, over all ranks
  micro_batch_size: fit         # BatchNorm sees one micro-batch: set it to get one result on any rank count

backend:
  name: auto                    # the quickest that fits; or ddp, fsdp or deepspeed: all train the same weights

optimizer:
  name: adamw                   # adamw, sgd, shampoo, soap, muon or demo
  lr: 3e-3
  weight_decay: 0.05

schedule:
  name: cosine
  warmup_steps: 10

train:
  epochs: 20
  eval_every: 45
