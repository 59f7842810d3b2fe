"""What an average, a user's schedule and a callback add to a step of a small gpt on two ranks."""

from pathlib import Path
from typing import Any

from scripts.benchmarks.common import Figures, Ratio, Settings, gpt_recipe, on_ranks
from scripts.benchmarks.stepping import OurLoop, interleave
from shardtrain.distributed.world import World

STEERED: dict[str, dict[str, Any]] = {
    "ema": {"train": {"steps": 10**6, "max_grad_norm": 1.0, "ema": 0.999}},
    "schedule": {"schedule": {"factory": f"{__name__}:rate"}},
    "callback": {"callbacks": [{"factory": f"{__name__}:Watcher"}]},
}
RATIOS = [Ratio(f"{name} / none", f"{name}, ms", "none, ms", at_most=1.05) for name in STEERED]


def rate(step: int, steps: int) -> float:
    return 1 - step / steps


class Watcher:
    def on_step(self, run: Any) -> None:
        run.log(twice=2 * run.metrics["loss"])


def measure(settings: Settings) -> Figures:
    return on_ranks(__name__, 2, settings)


def on_rank(world: World, folder: Path, toy: bool) -> Figures:
    contenders = {
        f"{name}, ms": OurLoop(gpt_recipe(16 if toy else 256, 2, 64, 8, **keys), world, folder / name)
        for name, keys in ({"none": {}} | STEERED).items()
    }
    return interleave(contenders, world, steps=2, rounds=2 if toy else 61)
