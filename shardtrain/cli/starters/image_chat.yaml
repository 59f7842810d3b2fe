# Train on conversations about images. The loss counts the assistant's replies only.
# It needs the hf and vision extras. In shardtrain's source folder: pip install '.[hf,vision]'
#
#   shardtrain run recipe.yaml
#   shardtrain generate runs/image_chat "What is this?" --image images/circle/00.png
#
# `shardtrain schema --markdown` lists every key.

output_dir: runs/image_chat

model:
  architecture: llava           # to fine-tune, replace both keys with `hf: ORG/NAME` and lower the rate
  args:
    image_token_index: 256
    vision_feature_layer: -1
    vision_config: {image_size: 32, patch_size: 8, hidden_size: 64, intermediate_size: 128,
                    num_hidden_layers: 2, num_attention_heads: 4}
    text_config: {hidden_size: 64, intermediate_size: 128, num_hidden_layers: 1, num_attention_heads: 4}
  # freeze: ["*vis*"]           # leaves the vision tower as it is

data:
  format: chat
  train: chats.jsonl            # a line has "messages", with parts {"type": "image"}, and their "images"
  tokenizer: processor          # a folder with a tokenizer and a processor; remove it for an `hf` model
  eval_fraction: 0.2            # or `eval:` and held-out files
  # max_image_size: 768         # shrinks larger images, which in many models then take fewer tokens

batch:
  train_batch_size: 16          # samples in one optimizer step, over all ranks
  micro_batch_size: fit         # samples in one pass on one rank: as many as memory allows

backend:
  name: auto                    # the quickest that fits; or ddp, fsdp or deepspeed: all train the same weights

optimizer:
  name: adamw
  lr: 2e-3

schedule:
  name: cosine
  warmup_steps: 10

train:
  epochs: 30                    # the sample data is tiny; 1 to 3 suit real data
  max_grad_norm: 1.0
  eval_every: 90
