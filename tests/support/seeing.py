"""Tiny models that see images, chats for them, and a plain loop through transformers' own processors."""

import json

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from transformers.video_processing_utils import VideoProcessorMixin

from tests.support.oracle import in_batches, train

SPECIAL = ["<pad>", "<s>", "<end>", "<turn>", "<boi>", "<img>", "<eoi>", "<vid>"]
TEXT = {"vocab_size": 256 + len(SPECIAL), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= LAYERS | {"num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.1}
VISION = LAYERS | {"image_size": 8, "patch_size": 4}
QWEN_VISION = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
QWEN_VISION |= {"patch_size": 2, "deepstack_visual_indexes": [0], "num_position_embeddings": 16}
M_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
CONFIGS = {
    "llava": {"text_config": TEXT, "vision_config": VISION, "image_token_index": 5, "image_seq_length": 4},
    "gemma3": {"text_config": TEXT | {"sliding_window": 16}, "vision_config": VISION, "image_token_index": 5}
    | {"mm_tokens_per_image": 4, "boi_token_index": 4, "eoi_token_index": 6},
    "qwen3_vl": {"text_config": TEXT | M_ROPE, "vision_config": QWEN_VISION, "image_token_id": 5}
    | {"video_token_id": 7, "vision_start_token_id": 4, "vision_end_token_id": 6},
}
WRITTEN = {"gemma3": "<boi>", "qwen3_vl": "<boi><img><eoi>"}
TILES = {"image_grid_pinpoints": [[8, 16], [16, 8], [16, 16]]}


def template(name):
    """LLaVA's renders a content only as parts, as the real one does."""
    parts = "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}"
    content = (
        parts
        if name == "llava"
        else f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{parts}{{% endif %}}"
    )
    turns = f"{{% for m in messages %}}<turn>{{{{ m.role[0] }}}}:{content}<end>{{% endfor %}}"
    return (
        "<s>"
        + turns.replace("IMAGE", WRITTEN.get(name, "<img>"))
        + "{% if add_generation_prompt %}<turn>a:{% endif %}"
    )


def tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(SPECIAL + alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(SPECIAL)
    named = {"boi_token": "<boi>", "image_token": "<img>", "eoi_token": "<eoi>", "video_token": "<vid>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        model_input_names=["input_ids", "attention_mask"],
        extra_special_tokens=named,
        **dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL, strict=False)),
    )


class Qwen3VLProcessor(transformers.Qwen3VLProcessor):
    def check_argument_for_proper_class(self, *_):
        """Without torchvision, transformers cannot check one for videos."""


def processor(name):
    square, shared = {"height": 8, "width": 8}, {"tokenizer": tokenizer(), "chat_template": template(name)}
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    if name == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=square)
        return transformers.LlavaProcessor(images, **options, **shared)
    if name == "llava_next":
        images = transformers.LlavaNextImageProcessorPil(size={"shortest_edge": 8}, crop_size=square, **TILES)
        return transformers.LlavaNextProcessor(images, **options, **shared)
    if name == "gemma3":
        return transformers.Gemma3Processor(
            transformers.Gemma3ImageProcessorPil(size=square), image_seq_length=4, **shared
        )
    images = transformers.Qwen2VLImageProcessorPil(
        patch_size=2, size={"shortest_edge": 16, "longest_edge": 256}
    )
    return Qwen3VLProcessor(images, video_processor=VideoProcessorMixin(), **shared)


def save_model(folder, name, **changes):
    settings = CONFIGS["llava"] | TILES if name == "llava_next" else CONFIGS[name]
    config = transformers.AutoConfig.for_model(name, **json.loads(json.dumps(settings | changes)))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        if weight.ndim > 1 and not weight.any():  # Gemma's projector would hide the tower
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(folder / name)
    processor(name).save_pretrained(folder / name)
    return folder / name


def load_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder)


def write_image(path, size=(12, 8), seed=0):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8)).save(
        path
    )
    return path


def chat(images, question="what?", reply="this"):
    """In TRL's form."""
    asked = [*[{"type": "image"}] * len(images), {"type": "text", "text": question}]
    replied = [{"type": "text", "text": reply}]
    return {
        "messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": replied}],
        "images": images,
    }


def write_chats(folder, counts):
    """A chat for each count of images, which differ in size."""
    rows = []
    for row, count in enumerate(counts):
        names = [f"pictures/{row}-{index}.png" for index in range(count)]
        for index, name in enumerate(names):
            write_image(folder / name, (8 + 4 * (row % 3), 8 + 5 * index), 10 * row + index)
        rows.append(chat(names, "what?" * (1 + row % 2), "this is " + "abc"[row % 3] * (1 + row % 4)))
    (path := folder / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path, rows


def inputs_of(own, folder, messages, images, **options):
    opened = [[Image.open(folder / name) for name in images]] if images else None
    text = own.apply_chat_template(messages, **options)
    return own(text=[text], images=opened, add_special_tokens=False, return_tensors="pt")


def encoded(own, folder, messages, images):
    """The processor's own inputs for one chat, with labels for its last reply."""
    whole = inputs_of(own, folder, messages, images)
    prompt = inputs_of(own, folder, messages[:-1], images, add_generation_prompt=True)
    whole["labels"] = whole.input_ids.clone()
    whole.labels[:, : prompt.input_ids.shape[1]] = -100
    return whole


def plain_loop(model, name, folder, rows, size, steps, lr):
    """One chat at a time. In a step with no image the tower has no gradient, and momentum leaves it alone."""
    own = processor(name)

    def mean_loss(batch):
        chats = [encoded(own, folder, row["messages"], row["images"]) for row in batch]
        counts = [(each.labels != -100).sum() for each in chats]
        return sum(model(**each).loss * count for each, count in zip(chats, counts, strict=True)) / sum(
            counts
        )

    optimizer = torch.optim.SGD(model.train().parameters(), lr=lr, momentum=0.9)
    return train(model, optimizer, in_batches(rows, size), steps, mean_loss, clip=1.0)
