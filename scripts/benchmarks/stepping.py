"""Timing the real training loop from inside a rank, a few steps at a time, in turn with a rival."""

import importlib
import json
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from scripts.benchmarks.common import Figures, Recipe, write_recipe
from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import Ranks
from shardtrain.distributed.session import rank_session
from shardtrain.distributed.world import World
from shardtrain.storage.mirror import Mirror
from shardtrain.training.hooks.choose import choose_hooks
from shardtrain.training.lifecycle import RunOptions, prepare
from shardtrain.training.loop import train_steps
from shardtrain.training.reporter import Reporter
from shardtrain.training.resuming.saving import open_checkpoints
from shardtrain.training.run import Run
from shardtrain.training.stopping import StopRequest


class OurLoop:
    """All that `shardtrain run` does in a step: data, passes, update and metrics."""

    def __init__(self, recipe: Recipe, world: World, output_dir: Path) -> None:
        if world.is_first:
            output_dir.mkdir()
            write_recipe(recipe, output_dir)
        world.everyone.barrier()
        plan = plan_recipe(
            output_dir.with_name(f"{output_dir.name}.yaml"), [], Ranks(world.size, "benchmark")
        )
        self.job, identity, self.progress = prepare(plan, world, RunOptions(), output_dir)
        self.checkpoints = open_checkpoints(self.job, identity, output_dir, mirror := Mirror(output_dir))
        reporter = Reporter(self.job, output_dir, 0)
        self._run = Run(
            self.job, self.progress, output_dir, mirror, reporter, self.checkpoints, StopRequest(None)
        )
        self._run.start(choose_hooks(self._run))

    def __call__(self, steps: int) -> None:
        train_steps(self._run, self.progress.step + steps, self.job.world.tick)


def interleave(
    contenders: Mapping[str, Callable[[int], None]], world: World, steps: int, rounds: int
) -> Figures:
    """Milliseconds a step. The order turns each round, so that none has a better place than another."""
    for contender in contenders.values():
        contender(2)
    figures: Figures = {name: [] for name in contenders}
    for index in range(rounds):
        first = index % len(names := list(contenders))
        for name in names[first:] + names[:first]:
            world.everyone.barrier()
            started = time.perf_counter()
            contenders[name](steps)
            world.everyone.barrier()
            figures[name].append((time.perf_counter() - started) / steps * 1e3)
    return figures


def main(module: str, folder: str, toy: str) -> None:
    with rank_session(timeout_s=600) as world:
        figures = importlib.import_module(module).on_rank(world, Path(folder), bool(int(toy)))
        if world.is_first:
            Path(folder, "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
