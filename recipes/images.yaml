# Classify images that lie in a folder for each class:
#   shardtrain run recipes/images.yaml data.train=photos
model:
  name: convnet
  args: {width: 32, stages: 3}

data:
  format: images
  train: photos
  eval_fraction: 0.1
  image_size: 64

batch:
  train_batch_size: 64

optimizer:
  name: soap
  weight_decay: 0.05

schedule:
  name: cosine
  warmup_steps: 20

train:
  epochs: 20
