"""What `auto` and `fit` choose for six models and five sizes of the pretend device, and what it then holds.

Seven more layouts of each model are drawn at random, to try the prediction where no choice leads. The device
counts every tensor. It has no fragmentation and no context, so these are not a GPU's figures.
"""

import gc
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from scripts.benchmarks.common import Figures, Ratio, Recipe, Settings, Skipped, on_ranks, write_recipe
from shardtrain.config.plan import Plan, plan_recipe
from shardtrain.config.ranks import Ranks
from shardtrain.distributed.world import World
from shardtrain.sizing.choice.layouts import layouts
from shardtrain.sizing.choice.search import Option, Search
from shardtrain.sizing.choice.shortages import MOST_RECOVERIES, Shortage
from shardtrain.sizing.devices import Devices
from shardtrain.sizing.samples import largest_sample
from shardtrain.sizing.traced_models import TracedModels
from shardtrain.training.inputs import open_recipe_data
from shardtrain.training.lifecycle import RunOptions, run_recipe

SHARES = (1.0, 0.6, 0.4, 0.25, 0.15)  # of the memory in which the quickest layout just fits
RATIOS = [
    Ratio("fit at the first try", "fit at once", "cases", at_least=0.9),
    Ratio("fit in the end", "fit in the end", "cases", at_least=1),
    Ratio("the largest error of a predicted peak", "its error, MB", "worst-predicted peak, MB", at_most=0.1),
]


def measure(settings: Settings) -> Figures:
    from tests.pretend_cuda import Unavailable, pretend_environment

    try:
        device = pretend_environment(gpus=2)
    except Unavailable as reason:
        raise Skipped(reason) from None
    with patch.dict(os.environ, device):
        return on_ranks(__name__, 2, settings)


def pictures(split: str) -> Any:
    generator = torch.Generator().manual_seed(0)
    images, labels = torch.randn(64, 3, 24, 24, generator=generator), torch.arange(64) % 10
    return torch.utils.data.TensorDataset(images, labels) if split == "train" else None


def recipes() -> dict[str, Recipe]:
    def language(kind: str, seq_len: int, batch: int, lora: Any = None, **sizes: int) -> Recipe:
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "vocab_size": 320}
        args = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 3} | heads | sizes
        return {
            "model": {"architecture": kind, "args": args, "lora": lora},
            "data": {"format": "text", "train": __file__, "seq_len": seq_len},
            "batch": {"train_batch_size": batch},
        }

    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    models = {
        "dense": language("llama", 32, 8, num_hidden_layers=8),
        "experts": language("qwen3_moe", 32, 8, **experts),
        "LoRA": language("qwen3", 32, 16, lora={"r": 8}),
        "long context": language("llama", 256, 2),
        "convolutional": {
            "model": {"name": "convnet", "args": {"width": 16, "stages": 3, "classes": 10}},
            "data": {"factory": f"{__file__}:pictures"},
            "batch": {"train_batch_size": 16},
        },
        "gpt with Muon": language("", 32, 8)
        | {
            "model": {"name": "gpt", "args": {"dim": 64, "layers": 3, "heads": 4}},
            "optimizer": {"name": "muon"},
        },
    }
    for recipe in models.values():
        recipe["batch"]["micro_batch_size"], recipe["data"]["workers"] = "fit", 0
        recipe |= {"backend": {"name": "auto"}, "train": {"steps": 2}}
    return models


def on_rank(world: World, folder: Path, toy: bool) -> Figures:
    models = {name: recipe for name, recipe in recipes().items() if not toy or name == "dense"}
    figures: Figures = {}
    cases = [
        case
        for name, recipe in models.items()
        for case in try_sizes(name, recipe, SHARES[::3] if toy else SHARES, world, folder)
    ]
    for case in cases:
        figures[f"{case['name']}: predicted / counted"] = [case["predicted"] / case["counted"]]
    figures["layouts at random: predicted / counted"] = [
        ratio for recipe in models.values() for ratio in try_at_random(recipe, 1 if toy else 7, world, folder)
    ]
    worst = max(cases, key=lambda case: abs(case["predicted"] / case["counted"] - 1))
    return figures | {
        "cases": [len(cases)],
        "fit at once": [sum(case["tries"] == 1 for case in cases)],
        "fit in the end": [sum(case["tries"] is not None for case in cases)],
        "worst-predicted peak, MB": [worst["counted"] / 1e6],
        "its error, MB": [abs(worst["predicted"] - worst["counted"]) / 1e6],
    }


def try_sizes(
    name: str, recipe: Recipe, shares: tuple[float, ...], world: World, folder: Path
) -> Iterator[dict[str, Any]]:
    """Sizes for which the choice is that nothing fits are left out."""
    plan, traced_models = open_recipe(recipe, world, folder)

    def choose(memory: int, shortages: list[Shortage]) -> list[Option]:
        found = []
        if world.is_first:
            search = Search(plan, traced_models, Devices.of_size(memory, "bf16"), shortages)
            found = search.next() if shortages else search.best()
        return world.everyone.gather(found)[0]

    plenty = choose(10**12, [])[0].peak.total / 0.89
    for memory in (int(share * plenty) for share in shares):
        shortages: list[Shortage] = []
        peaks, tries = [], None
        while tries is None and len(shortages) <= MOST_RECOVERIES and (found := choose(memory, shortages)):
            layout, peak = found[0].layout, found[0].peak
            peaks.append((peak.total, counted := count_peak(layout.plan, world)))
            if counted <= memory:
                tries = len(peaks)
            shortages.append(Shortage.of(layout, peak, memory))
        if peaks:
            case = {"name": f"{name} in {memory / 1e6:.1f} MB", "overrides": shortages[0].overrides}
            yield case | {"predicted": peaks[0][0], "counted": peaks[0][1], "tries": tries}


def try_at_random(recipe: Recipe, count: int, world: World, folder: Path) -> Iterator[float]:
    plan, traced_models = open_recipe(recipe, world, folder)
    search = Search(plan, traced_models, devices := Devices.of_size(10**12, "bf16"))
    for layout in random.Random(1).sample([*layouts(plan, devices, {}, traced_models.most_samples)], count):
        yield search.peak(layout).total / count_peak(layout.plan, world)


def open_recipe(recipe: Recipe, world: World, folder: Path) -> tuple[Plan, TracedModels]:
    path = world.everyone.gather(world.is_first and write_recipe(recipe, folder / "run"))[0]
    plan = plan_recipe(Path(str(path)), [], Ranks(world.size, "benchmark"))
    data = open_recipe_data(plan.recipe)
    return plan, TracedModels(data, largest_sample(data), Devices.of_size(1, "bf16"))


def count_peak(plan: Plan, world: World) -> int:
    """Of a whole run, on the fullest rank."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run_recipe(plan, world, RunOptions(resume="never"))
    return max(world.everyone.gather(torch.cuda.max_memory_allocated() - before))
