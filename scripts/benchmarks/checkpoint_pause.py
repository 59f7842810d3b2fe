"""How long training pauses for a checkpoint of a 50M-parameter gpt with AdamW, beside a blocking save."""

import time
from pathlib import Path

from scripts.benchmarks.common import Figures, Ratio, Settings, gpt_recipe, on_ranks
from scripts.benchmarks.stepping import OurLoop
from shardtrain.distributed.world import World

RATIOS = [
    Ratio("a run's first pause / blocking", "first pause, ms", "blocking, ms", at_most=0.3),
    Ratio("a later pause / blocking", "later pause, ms", "blocking, ms", at_most=0.3),
]


def measure(settings: Settings) -> Figures:
    return on_ranks(__name__, 1, settings)


def on_rank(world: World, folder: Path, toy: bool) -> Figures:
    train = {"steps": 10**6, "checkpoint_every": 1, "keep_checkpoints": 1}
    loop = OurLoop(
        gpt_recipe(*((16, 1) if toy else (768, 7)), seq_len=8, micro=1, train=train), world, folder / "run"
    )
    loop(1)
    saves = {
        "blocking, ms": loop.checkpoints.save_now,  # which also frees the copy that later pauses reuse
        "first pause, ms": loop.checkpoints.save_if_due,
        "later pause, ms": loop.checkpoints.save_if_due,
    }
    figures: Figures = {name: [] for name in saves}
    for _ in range(1 if toy else 5):
        for name, save in saves.items():
            loop.checkpoints.save_now(loop.progress)  # only waits: this step is saved or on its way
            loop.progress.step += 1
            started = time.perf_counter()
            save(loop.progress)
            figures[name].append((time.perf_counter() - started) * 1e3)
    loop.checkpoints.save_now(loop.progress)
    return figures
