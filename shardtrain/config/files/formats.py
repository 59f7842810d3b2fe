"""Reading a config file, and which tool it is for. Its keys decide, since its name says little."""

import re
from pathlib import Path
from typing import Any, Literal

import hjson

from shardtrain.config.files.document import MAX_DEPTH, MAX_VALUES, Document, dotted, read_bytes, refusal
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
_TOO_DEEP = f"Nested deeper than the limit of {MAX_DEPTH} levels."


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


def read_hjson(path: Path) -> Document:
    """JSON as DeepSpeed reads it: Hjson, which forgives comments, stray commas and missing quotes."""
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise refusal(
            Origin(path), f"Not text: {error.reason} at byte {error.start}. Save it as UTF-8."
        ) from None
    try:
        # Mappings arrive as tuples of pairs, which keep duplicate keys.
        pairs = hjson.loads(text, object_pairs_hook=tuple)
    except hjson.HjsonDecodeError as error:
        raise refusal(Origin(path, error.lineno), f"Not valid JSON, nor Hjson: {error.msg}.") from None
    except RecursionError:
        raise refusal(Origin(path), _TOO_DEEP) from None
    except (IndexError, OverflowError, ValueError):
        raise refusal(
            Origin(path), "Not valid JSON: a number is out of range, or the file is cut short."
        ) from None
    if not isinstance(pairs, tuple) or not pairs:
        raise refusal(Origin(path), 'The file holds no "key": value pairs.')
    locator = _Locator(path, text)
    return Document(locator.value(pairs, "", depth=1), locator.origins)


class _Locator:
    """hjson keeps no positions, but it keeps the order: each key is the next of its name in the text."""

    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.text = re.sub(r"(?m)^[ \t]*(#|//).*", "", text)
        self.position = 0
        self.origins = {"": Origin(path, 1)}

    def value(self, value: Any, key: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise refusal(Origin(self.path), _TOO_DEEP)
        if len(self.origins) > MAX_VALUES:
            raise refusal(Origin(self.path), f"More than the limit of {MAX_VALUES:,} values.")
        if isinstance(value, list):
            return [self.value(item, dotted(key, index), depth + 1) for index, item in enumerate(value)]
        if not isinstance(value, tuple):
            return value
        mapping = {}
        for name, item in value:
            child, origin = dotted(key, name), self.find(name)
            if name in mapping:
                raise refusal(origin, f"is also given on line {self.origins[child].line}. Keep one.", child)
            self.origins[child] = origin
            mapping[name] = self.value(item, child, depth + 1)
        return mapping

    def find(self, name: str) -> Origin:
        if match := re.compile(rf"(?<!\w){re.escape(name)}[\"']?\s*:").search(self.text, self.position):
            self.position = match.end()
        return Origin(self.path, self.text.count("\n", 0, self.position) + 1)
