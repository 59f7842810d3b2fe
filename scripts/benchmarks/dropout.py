"""A step with dropout for each sample, beside one with torch's own: the built-in gpt, and BERT on texts."""

import json
import random
from pathlib import Path
from typing import Any

import torch

from scripts.benchmarks.common import Figures, Ratio, Recipe, Settings, gpt_recipe, on_ranks
from scripts.benchmarks.stepping import OurLoop, interleave
from shardtrain.distributed.world import World

BATCHES: dict[str, dict[str, Any]] = {
    "per sample": {"train_batch_size": 8},
    "torch's": {"train_batch_size": 8, "micro_batch_size": 8},
}
RATIOS = [
    Ratio(f"{model}: per sample / torch's", f"{model}, per sample, ms", f"{model}, torch's, ms", at_most=1.1)
    for model in ("gpt", "bert")
]


def measure(settings: Settings) -> Figures:
    return on_ranks(__name__, 1, settings)


def on_rank(world: World, folder: Path, toy: bool) -> Figures:
    torch.set_num_threads(1)
    width = 16 if toy else 256
    gpt = gpt_recipe(width, 2, 128, 8)
    gpt["model"]["args"]["dropout"] = 0.1
    contenders = {
        f"{model}, {kind}, ms": OurLoop(recipe | {"batch": batch}, world, folder / f"{model}-{index}")
        for model, recipe in {"gpt": gpt, "bert": _bert(width, folder / "texts.jsonl")}.items()
        for index, (kind, batch) in enumerate(BATCHES.items())
    }
    return interleave(contenders, world, steps=1, rounds=2 if toy else 25)


def _bert(width: int, texts: Path) -> Recipe:
    chance = random.Random(0)
    rows = ({"text": f"{n} " + "word " * chance.randint(5, 24), "label": n % 2} for n in range(256))
    texts.write_text("".join(json.dumps(row) + "\n" for row in rows))
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4}
    return {
        "model": {"architecture": "bert", "args": sizes | {"num_hidden_layers": 2}},
        "data": {"format": "labelled", "train": str(texts), "tokenizer": "bytes", "seq_len": 128},
        "train": {"steps": 10**6},
    }
