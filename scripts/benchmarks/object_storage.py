"""Does training from a bucket cost time, and does a larger corpus there cost time or memory? Needs Linux.

The store is SeaweedFS on loopback, so it competes with the rank for the cores, and has no network's latency.
"""

import json
import os
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil

from scripts.benchmarks.common import (
    Figures,
    Ratio,
    Recipe,
    Settings,
    Skipped,
    finish,
    gpt_recipe,
    scratch,
    start,
    write_recipe,
)
from scripts.benchmarks.s3_server import BUCKET, client, client_variables, s3_server, why_unavailable

WARM_UP_STEPS = 3
RATIOS = [
    Ratio("a step: bucket / disk", "ms a step, bucket", "ms a step, disk", at_most=1.05),
    Ratio("time to the first step: 10x / 1x", "s to the first step, 10x", "s to the first step, 1x"),
    Ratio("a rank's and its worker's memory: 10x / 1x", "own MB, 10x", "own MB, 1x"),
]


def measure(settings: Settings) -> Figures:
    if reason := why_unavailable():
        raise Skipped(reason)
    shards, shard_tokens, rounds = (1, 2**14, 1) if settings.toy else (8, 2**21, 3)
    figures = defaultdict(list)
    others = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))}
    with (
        s3_server() as port,
        patch.dict(os.environ, others | client_variables(port), clear=True),
        scratch() as folder,
    ):
        (store := client(port)).mkdir(BUCKET)
        (folder / "1x").mkdir()
        for number in range(10 * shards):
            content = np.random.default_rng(number).integers(0, 256, shard_tokens, np.uint16).tobytes()
            store.pipe(f"{BUCKET}/10x/{number}.bin", content)
            if number < shards:
                store.pipe(f"{BUCKET}/1x/{number}.bin", content)
                (folder / f"1x/{number}.bin").write_bytes(content)

        def in_new_process(*corpora: str, dim: int, steps: int) -> list[dict[str, float]]:
            with scratch() as cold:  # nothing is in its cache
                recipes = [
                    str(write_recipe(_recipe(corpus, dim, steps, cold), cold / str(index)))
                    for index, corpus in enumerate(corpora)
                ]
                finish(start([sys.executable, "-m", __name__, *recipes]))
                return [
                    json.loads((cold / f"{index}/watch.json").read_text()) for index in range(len(corpora))
                ]

        for scale in ("1x", "10x") * rounds:
            [run] = in_new_process(f"s3://{BUCKET}/{scale}", dim=16, steps=WARM_UP_STEPS + 2 * rounds)
            figures[f"s to the first step, {scale}"].append(run["first_step_s"])
            figures[f"own MB, {scale}"].append(run["own_mb"])
        places = {"disk": str(folder / "1x"), "bucket": f"s3://{BUCKET}/1x"}
        turns = ["disk", "bucket"] if settings.toy else ["disk", "bucket", "bucket", "disk"] * rounds
        dim, steps = (16, WARM_UP_STEPS + 1) if settings.toy else (192, WARM_UP_STEPS + 12)
        for name, run in zip(
            turns, in_new_process(*map(places.__getitem__, turns), dim=dim, steps=steps), strict=True
        ):
            figures[f"ms a step, {name}"].append(run["step_ms"])
    return dict(sorted(figures.items()))


def _recipe(corpus: str, dim: int, steps: int, cache: Path) -> Recipe:
    recipe = gpt_recipe(dim, layers=4, seq_len=256, micro=8, train={"steps": steps})
    recipe["model"]["args"]["vocab_size"] = 256
    recipe["data"] |= {"format": "tokens", "train": corpus, "cache_dir": str(cache / "cache")}
    return recipe | {"callbacks": [{"factory": f"{__file__}:Watch"}]}


class Watch:
    def __init__(self) -> None:
        self._times: list[float] = []

    def on_step(self, run: Any) -> None:
        self._times.append(time.time())
        if run.step < run.steps:
            return
        rank, timed = psutil.Process(), self._times[WARM_UP_STEPS - 1 :]
        own = rank.memory_info().rss + sum(child.memory_full_info().uss for child in rank.children())
        found = {
            "first_step_s": self._times[0] - float(os.environ["BENCHMARK_STARTED_AT"]),
            "step_ms": (timed[-1] - timed[0]) / (len(timed) - 1) * 1e3,
            "own_mb": own / 1e6,
        }
        (run.output_dir / "watch.json").write_text(json.dumps(found))


def main(*recipes: str) -> None:
    from shardtrain.config.plan import plan_recipe
    from shardtrain.config.ranks import Ranks
    from shardtrain.distributed.session import rank_session
    from shardtrain.training.lifecycle import RunOptions, run_recipe

    with rank_session(timeout_s=600) as world:
        for recipe in recipes:
            os.environ["BENCHMARK_STARTED_AT"] = str(
                time.time()
            )  # after torch's import, which would hide the rest
            run_recipe(plan_recipe(Path(recipe), [], Ranks(1, "benchmark")), world, RunOptions())


if __name__ == "__main__":
    main(*sys.argv[1:])
