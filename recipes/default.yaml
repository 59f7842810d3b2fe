# A small byte-level GPT on the source of Python's standard library: about a minute on two cores.
model:
  name: gpt
  args: {dim: 128, layers: 2, heads: 4}

data:
  format: text
  train: builtin:python-stdlib
  eval_fraction: 0.01
  seq_len: 64

batch:
  train_batch_size: 24

optimizer:
  name: soap
  lr: 3e-3

schedule:
  name: wsd
  warmup_steps: 20

train:
  steps: 400
  max_grad_norm: 1.0
  eval_every: 100
