"""How long training pauses for a checkpoint of a 50M-parameter gpt with AdamW, beside a blocking save."""

import time
from pathlib import Path

from scripts.benchmarks.common import Figures, Ratio, Settings, gpt_recipe, on_ranks
from scripts.benchmarks.stepping import OurLoop
from shardtrain.distributed.world import World
from shardtrain.storage.mirror import Mirror
from shardtrain.training.resuming.saving import open_checkpoints

RATIOS = [Ratio("pause / blocking", "pause, ms", "blocking, ms", at_most=0.3)]


def measure(settings: Settings) -> Figures:
    return on_ranks(__name__, 1, settings)


def on_rank(world: World, folder: Path, toy: bool) -> Figures:
    train = {"steps": 10**6, "checkpoint_every": 2, "keep_checkpoints": 1}
    recipe = gpt_recipe(*((16, 1) if toy else (768, 7)), seq_len=8, micro=1, train=train)
    loop = OurLoop(recipe, world, folder / "run")
    figures: Figures = {"blocking, ms": [], "pause, ms": []}
    loop(1)
    for _ in range(1 if toy else 5):
        run = folder / "run"
        checkpoints = open_checkpoints(loop.job, {}, run, Mirror(run))  # anew, to time a run's first pause
        checkpoints.save_if_due(loop.progress)
        time.sleep(0 if toy else 1)  # in place of the steps up to the first checkpoint
        for name, save in {
            "pause, ms": checkpoints.save_if_due,
            "blocking, ms": checkpoints.save_now,
        }.items():
            loop.progress.step += 1
            started = time.perf_counter()
            save(loop.progress)
            figures[name].append((time.perf_counter() - started) * 1e3)
            checkpoints.save_now(loop.progress)  # only waits for the one on its way
    return figures
