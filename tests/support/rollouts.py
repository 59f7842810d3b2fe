"""A tiny policy with a few letters for a vocabulary, so that some of its random completions end."""

import json
import string

import torch
import transformers

from shardtrain.hf.byte_tokenizer import byte_level_tokenizer
from tests.support.frozen import write_rows

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
ROWS = [{"prompt": "abcdefgh"[n % 8] * (3 + n % 4) + "ab"[n // 8], "letter": "abc"[n % 3]} for n in range(11)]


def save_policy(folder, seed=0, kind=transformers.AutoModelForCausalLM, **changes):
    tokenizer = byte_level_tokenizer(string.ascii_lowercase[:11], chat_template=TEMPLATE)
    special = {"eos_token": "<end>", "pad_token": "<end>", "extra_special_tokens": ["<user>", "<assistant>"]}
    tokenizer.add_special_tokens(special)
    ids = {
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        "bos_token_id": None,
    }
    settings = (
        SIZES | ids | {"num_key_value_heads": 2, "vocab_size": len(tokenizer), "initializer_range": 0.1}
    )
    torch.manual_seed(seed)
    kind.from_config(transformers.LlamaConfig(**settings | changes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def grpo_recipe(folder):
    """11 prompts in batches of 3: an epoch ends with a short step."""
    return {
        "model": {"hf": save_policy(folder / "policy")},
        "task": {
            "rewards": [f"{__file__}:has_letter", {"function": f"{__file__}:short", "weight": 0.3}],
            "num_generations": 4,
            "max_completion_length": 10,
        },
        "data": {"format": "prompts", "train": write_rows(folder / "prompts.jsonl", ROWS), "shuffle": False},
        "batch": {"train_batch_size": 12, "micro_batch_size": 4, "uneven": True},
        "optimizer": {"name": "sgd", "lr": 0.5},
        "train": {"steps": 2},
        "logging": {"completions": 100},
    }


def lines_of(run, split="train"):
    lines = map(json.loads, (run.folder / "completions.jsonl").read_text().splitlines())
    return [line for line in lines if line["split"] == split]


def text_of(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]


def has_letter(completions, letter, **_):
    """For one letter, every completion scores alike."""
    return [
        0.0 if own == "c" else text_of(each).count(own) for each, own in zip(completions, letter, strict=True)
    ]


async def short(completion_ids, letter, trainer_state, **_):
    return [
        None if len(ids) % 5 == 1 or own == "c" else (1 + trainer_state.global_step) / len(ids)
        for ids, own in zip(completion_ids, letter, strict=True)
    ]


class ShortOfMemory:
    """A callback. While its run lasts, no weights can be gathered, and rows are sampled one by one."""

    def __init__(self):
        from shardtrain.backends import sampling

        self._module, self._real = sampling, sampling.free_memory
        sampling.free_memory = lambda device: 1

    def on_end(self, *_, **__):
        self._module.free_memory = self._real
