"""Does a rank's memory, or its wait for the first batch, grow with the corpus? Needs Linux.

Every figure comes from a fresh process. One corpus is .jsonl text, tokenized as bytes, from a warm cache. The
other is one token shard or ten, from a cold one.
"""

import itertools
import json
import random
import string
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from scripts.benchmarks.common import ROOT, Figures, Ratio, Settings
from shardtrain.config.schema.data import DataConfig
from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.task import TaskConfig
from shardtrain.data.feed import BatchLayout, Feed
from shardtrain.data.opening import open_data

STEPS = 2000
RATIOS = [
    Ratio(f"{kind}{what}: 10x / 1x", f"{kind}{what}, 10x", f"{kind}{what}, 1x")
    for kind in ("", "shards, ")
    for what in ("own MB", "ms to the first batch")
]


def measure(settings: Settings) -> Figures:
    megabytes, rounds = (2, 1) if settings.toy else (50, 3)
    figures = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        corpora = {scale: Path(folder, f"{scale}x.jsonl") for scale in (1, 10)}
        for scale, corpus in corpora.items():
            write_corpus(corpus, scale * megabytes)
            figures[f"peak MB while preparing, {scale}x"].append(in_new_process(corpus)["peak_mb"])
        for _, (scale, corpus) in itertools.product(range(rounds), corpora.items()):
            warm = in_new_process(corpus)
            figures[f"own MB, {scale}x"].append(warm["own_mb"])
            figures[f"ms to the first batch, {scale}x"].append(warm["first_batch_ms"])
            figures[f"ms a step, {scale}x"].append(warm["step_ms"])
            cold = in_new_process(write_shards(Path(folder, f"{scale}x"), scale, 2 * megabytes))
            figures[f"shards, own MB, {scale}x"].append(cold["own_mb"])
            figures[f"shards, ms to the first batch, {scale}x"].append(cold["first_batch_ms"])
    return dict(sorted(figures.items()))


def write_corpus(path: Path, megabytes: int) -> None:
    letters = random.Random(0).choices(string.ascii_lowercase + " " * 5, k=1_000_000)
    documents = ("".join(letters[start : start + 2000]) for start in range(0, len(letters), 2000))
    megabyte = "".join(json.dumps({"text": document}) + "\n" for document in documents)
    with path.open("w") as file:
        file.writelines(itertools.repeat(megabyte, megabytes))


def write_shards(folder: Path, count: int, megabytes: int) -> Path:
    folder.mkdir(exist_ok=True)
    for number in range(count):
        with (folder / f"{number}.bin").open("wb") as file:
            file.write(random.Random(number).randbytes(1 << 18))
            file.truncate(megabytes * 10**6)  # the rest takes no room on the disk
    return folder


def in_new_process(corpus: Path) -> dict[str, float]:
    return json.loads(
        subprocess.check_output([sys.executable, "-m", __name__, corpus], cwd=ROOT, timeout=600)
    )


def read_as_a_rank(corpus: Path) -> dict[str, float]:
    kind: Any = "tokens" if corpus.is_dir() else "text"
    config = DataConfig(format=kind, train=str(corpus), cache_dir=str(corpus.parent / "cache"))
    layout = BatchLayout(train_batch_size=8, micro_batch_size=8, rank=0, world_size=1)
    started = time.perf_counter()
    data = open_data(config, ModelConfig(), TaskConfig(), seed=0)
    peak = megabytes_of("VmHWM")
    steps = Feed(data, config, layout, seed=0, device=torch.device("cpu"), epochs=None).train()
    next(steps)
    first_batch = time.perf_counter()
    for _ in range(STEPS):
        next(steps)
    return {
        "first_batch_ms": (first_batch - started) * 1e3,
        "step_ms": (time.perf_counter() - first_batch) / STEPS * 1e3,
        "peak_mb": peak,
        # Pages of the mapped cache are left out: ranks share them, and the kernel takes them back at will.
        "own_mb": megabytes_of("RssAnon"),
    }


def megabytes_of(field: str) -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024 / 1e6


if __name__ == "__main__":
    print(json.dumps(read_as_a_rank(Path(sys.argv[1]))))
