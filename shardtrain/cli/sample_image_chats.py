"""The files of the `image_chat` starter: chats about shapes, and a processor for a model that is new."""

import json
import tempfile
from pathlib import Path

from shardtrain.cli.sample_data import sample_images

_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<end>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
_PROCESSOR = {
    "processor_class": "LlavaProcessor",
    "patch_size": 8,
    "num_additional_image_tokens": 1,
    "vision_feature_select_strategy": "default",
    "image_processor": {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": 32},
        "crop_size": {"height": 32, "width": 32},
    },
}


def sample_image_chats() -> dict[str, bytes]:
    """By their paths."""
    from shardtrain.hf.byte_tokenizer import BYTE_TOKENS, byte_level_tokenizer

    files = {f"images/{name}": image for name, image in sample_images().items()}
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}
    rows = (
        {
            "messages": [question, {"role": "assistant", "content": f"A {Path(name).parent.name}."}],
            "images": [name],
        }
        for name in files
    )
    files["chats.jsonl"] = "".join(json.dumps(row) + "\n" for row in rows).encode()
    files["processor/processor_config.json"] = json.dumps(_PROCESSOR, indent=2).encode()
    tokenizer = byte_level_tokenizer(BYTE_TOKENS, chat_template=_TEMPLATE)
    tokenizer.add_tokens(["<image>", "<end>", "<pad>"], special_tokens=True)
    tokenizer.eos_token, tokenizer.pad_token = "<end>", "<pad>"
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return files | {f"processor/{file.name}": file.read_bytes() for file in Path(folder).iterdir()}
