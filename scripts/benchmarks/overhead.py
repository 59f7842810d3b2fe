"""What a step of a tiny gpt costs beyond a plain loop that has its batches ready and logs nothing."""

from pathlib import Path

from scripts.benchmarks.by_hand import hand_written_loop
from scripts.benchmarks.common import Figures, Ratio, Settings, gpt_recipe, on_ranks
from scripts.benchmarks.stepping import OurLoop, interleave
from shardtrain.distributed.world import World

RATIOS = [Ratio("our own cost / 0.5 ms", "our own cost, ms", "budget, ms", at_most=1.0)]


def measure(settings: Settings) -> Figures:
    figures = on_ranks(__name__, 1, settings)
    costs = [ours - plain for ours, plain in zip(*figures.values(), strict=True)]
    return figures | {"our own cost, ms": costs, "budget, ms": [0.5] * len(costs)}


def on_rank(world: World, folder: Path, toy: bool) -> Figures:
    recipe = gpt_recipe(dim=16, layers=2, seq_len=8, micro=4)
    contenders = {"ours, ms": OurLoop(recipe, world, folder / "run"), "plain, ms": hand_written_loop(recipe)}
    return interleave(contenders, world, steps=2 if toy else 200, rounds=2 if toy else 15)
