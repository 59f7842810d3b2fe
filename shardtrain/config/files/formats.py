"""Which tool a config file is for. Its keys decide, since names such as `zero3.conf` say little."""

from pathlib import Path
from typing import Any, Literal

from shardtrain.config.files.document import Document, read_bytes
from shardtrain.config.files.hjson_io import read_hjson
from shardtrain.config.files.yaml_io import read_yaml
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


def read_config(path: Path) -> Document:
    suffix = path.suffix.lower()
    braced = suffix not in (".yaml", ".yml") and read_bytes(path).lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in b"{/"
    return read_hjson(path) if braced or suffix in (".json", ".hjson") else read_yaml(path)


def format_of(values: dict[str, Any]) -> Format:
    if values.keys() & _RECIPE_KEYS:
        return "recipe"
    if values.keys() & _ACCELERATE_KEYS:
        return "accelerate"
    return "DeepSpeed" if values.keys() & _DEEPSPEED_KEYS else "recipe"
