"""Which tool a config file is for. Its keys decide, since names such as `zero3.conf` say little."""

from pathlib import Path
from typing import Any, Literal

from shardtrain.config.files.document import Document, read_bytes, refusal
from shardtrain.config.files.hjson_io import read_hjson
from shardtrain.config.files.yaml_io import read_yaml
from shardtrain.config.problems import Origin
from shardtrain.config.schema.recipe import Recipe

Format = Literal["recipe", "DeepSpeed", "accelerate"]

_RECIPE_KEYS = {"extends", *Recipe.model_fields} - {"optimizer", "seed"}
_ACCELERATE_KEYS = {"compute_environment", "distributed_type", "num_machines", "num_processes"}
_DEEPSPEED_KEYS = {
    "bf16",
    "fp16",
    "gradient_accumulation_steps",
    "gradient_clipping",
    "scheduler",
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "zero_optimization",
}
# By a key that each has. They share others with DeepSpeed and with recipes, such as bf16 and output_dir.
_OTHER_TRAINERS = {
    "base_model": "axolotl",
    "checkpointer": "torchtune",
    "finetuning_type": "LLaMA-Factory",
    "model_name_or_path": "TRL or transformers' Trainer",
    "seed_everything": "Lightning",
}
ONLY_THESE = (
    "shardtrain reads recipes, and DeepSpeed's and accelerate's configs. `shardtrain init` writes a recipe."
)


def read_config(path: Path) -> Document:
    suffix = path.suffix.lower()
    braced = suffix not in (".yaml", ".yml") and read_bytes(path).lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in b"{/"
    document = read_hjson(path) if braced or suffix in (".json", ".hjson") else read_yaml(path)
    keys = document.values.keys()
    tool = next((tool for key, tool in _OTHER_TRAINERS.items() if key in keys), None)
    if tool and not keys & {"extends", "train", "zero_optimization", *_ACCELERATE_KEYS}:
        raise refusal(Origin(path), f"This looks like a config for {tool}. {ONLY_THESE}")
    return document


def format_of(values: dict[str, Any]) -> Format:
    if values.keys() & _RECIPE_KEYS:
        return "recipe"
    if values.keys() & _ACCELERATE_KEYS:
        return "accelerate"
    return "DeepSpeed" if values.keys() & _DEEPSPEED_KEYS else "recipe"
