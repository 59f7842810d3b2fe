"""How start-up, the step and the exchange grow with ten times the tensors: Muon under ZeRO-2 on two ranks."""

import time
from pathlib import Path
from statistics import median

from scripts.benchmarks.common import Figures, Ratio, Settings, column, gpt_recipe, on_ranks
from scripts.benchmarks.stepping import OurLoop
from shardtrain.distributed.world import World

RATIOS = [
    Ratio(f"{what}: 10x / 1x", f"{what}, 10x, ms", f"{what}, 1x, ms")
    for what in ("start-up", "step", "exchange")
]


def measure(settings: Settings) -> Figures:
    return on_ranks(__name__, 2, settings)


def on_rank(world: World, folder: Path, toy: bool) -> Figures:
    figures: Figures = {}
    sections = {"backend": {"name": "deepspeed", "stage": 2}, "optimizer": {"name": "muon"}}
    for index in range(2 if toy else 4):
        for scale in (1, 10):
            recipe = gpt_recipe(32, scale * (1 if toy else 12), seq_len=8, micro=1, **sections)
            started = time.perf_counter()
            loop = OurLoop(recipe, world, output_dir := folder / f"{index}-{scale}")
            start_up = time.perf_counter() - started
            loop(2 if toy else 10)
            if index and world.is_first:  # the first round pays for the imports
                step, exchange = (median(column(output_dir, f"{key}_time_s")) for key in ("step", "exchange"))
                for what, seconds in {"start-up": start_up, "step": step, "exchange": exchange}.items():
                    figures.setdefault(f"{what}, {scale}x, ms", []).append(seconds * 1e3)
    return figures
