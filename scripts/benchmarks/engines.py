"""A step of a 10M-parameter gpt on two ranks, beside a hand-written loop on the same engine."""

from pathlib import Path

from scripts.benchmarks.by_hand import hand_written_loop
from scripts.benchmarks.common import Figures, Ratio, Settings, gpt_recipe, on_ranks
from scripts.benchmarks.stepping import OurLoop, interleave
from shardtrain.config.schema.backend import BACKENDS
from shardtrain.distributed.world import World

CASES = {
    label: {"backend": {"name": name} | ({} if stage is None else {"stage": stage})}
    for label, (name, stage) in BACKENDS.items()
}
CASES["zero2 with Muon"] = CASES["zero2"] | {"optimizer": {"name": "muon"}}
RATIOS = [
    Ratio(
        f"{case}: ours / by hand",
        f"{case}, ms",
        f"{case} by hand, ms",
        at_most=1.0 if "Muon" in case else 1.03,
    )
    for case in CASES
]


def measure(settings: Settings) -> Figures:
    return on_ranks(__name__, 2, settings)


def on_rank(world: World, folder: Path, toy: bool) -> Figures:
    figures = {}
    for case, sections in CASES.items():
        recipe = gpt_recipe(*((16, 1, 8, 1) if toy else (384, 6, 128, 4)), **sections)
        ours, theirs = OurLoop(recipe, world, folder / case), hand_written_loop(recipe)
        contenders = {f"{case}, ms": ours, f"{case} by hand, ms": theirs}
        figures |= interleave(contenders, world, steps=1, rounds=1 if toy else 30)
    return figures
