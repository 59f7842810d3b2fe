"""One rank of 8, 64 and 512 for the 8B and 70B recipes: its set-up, files, bytes and collectives.

The other ranks are torch's fake process group, so no time here includes a network. Every case resumes one
checkpoint of 512 ranks, made of sparse files. Its label says how much of that was really done:

    held      the real set-up, from a seed and from the checkpoint
    dropped   the share is too large to hold: it is checked and read, and each range is dropped at once
    counted   it is too large to read in a minute: the reader asks for every range, and no byte moves

A rank is allowed to read twice its share, the index, and one block of the check, which it cannot split.
Collectives are counted in a step of one pass, on a model with the same layers but narrow ones.
"""

import json
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from math import prod
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from scripts.benchmarks.common import (
    ROOT,
    Figures,
    Ratio,
    Recipe,
    Settings,
    finish,
    scratch,
    start,
    write_recipe,
)
from scripts.benchmarks.stepping import OurLoop
from shardtrain.backends.guards import Lockstep
from shardtrain.checkpoint.checksums import block_size_for, checksums, share_of_blocks
from shardtrain.checkpoint.format import INDEX, MANIFEST, STATE, WEIGHT, rank_file
from shardtrain.checkpoint.manifest import Manifest, Progress
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.snapshot import Placement, Snapshot
from shardtrain.checkpoint.writer import Receipt, complete
from shardtrain.config.plan import Plan, plan_recipe
from shardtrain.config.ranks import Ranks
from shardtrain.distributed.shard import Range, even_range
from shardtrain.distributed.world import World
from shardtrain.terminal import log
from shardtrain.training.inputs import describe_model, open_task
from shardtrain.training.lifecycle import RunOptions, prepare
from shardtrain.training.resuming.identity import run_identity

MODELS, RANKS = ("8b", "70b"), (8, 64, 512)
TOY_RANKS = (2, 4, 8)
PLAYED_RANK = 1  # the first one has chores of its own
MOST_HELD, MOST_READ = 4e9, 16e9  # bytes of a share
NARROW = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}

RATIOS = [
    Ratio(f"{model}, {size} ranks: read / allowed", f"{case}: read, MB", f"{case}: allowed, MB", 1.0)
    for model in MODELS
    for size in RANKS
    for case in [f"{model}, {size} ranks"]
]

Shapes = dict[str, list[int]]


def measure(settings: Settings) -> Figures:
    with scratch() as folder:
        finish(start([sys.executable, "-m", __name__, str(folder), str(int(settings.toy))]))
        return json.loads((folder / "figures.json").read_text())


def main(folder: Path, toy: bool) -> None:
    log.setLevel(logging.ERROR)
    np.save(folder / "tokens.npy", np.arange(2**14, dtype=np.uint16) % 256)
    figures: dict[str, float] = {}
    for model in MODELS:
        sizes = TOY_RANKS if toy else RANKS
        narrow = NARROW | {"vocab_size": 256} | ({"num_hidden_layers": 1} if toy else {})
        recipe = _recipe(model, folder, narrow if toy else {"vocab_size": 128_256}, sizes[-1])
        checkpoint = _sparse_checkpoint(_plan(recipe, folder / model, sizes[-1]), folder / f"{model}-saved")
        for label, size in zip(RANKS, sizes, strict=True):
            case, run = f"{model}, {label} ranks", folder / f"{model}-{size}"
            with _played_world(size) as world:  # the step comes first, and so pays for the imports
                collectives = _collectives(_recipe(model, folder, narrow, size), world, run)
                found = _set_up(_plan(recipe, run, size), world, checkpoint, toy)
            figures |= {f"{case}: {key}": value for key, value in found.items()}
            figures[f"{case}: collectives in a step"] = collectives
    (folder / "figures.json").write_text(json.dumps({key: [value] for key, value in figures.items()}))


def _recipe(model: str, folder: Path, args: dict[str, int], batch_size: int) -> Recipe:
    tokens = {"format": "tokens", "train": str(folder / "tokens.npy"), "seq_len": 8}
    return {
        "extends": str(ROOT / "recipes" / f"dense-{model}.yaml"),
        "model": {"args": args},
        "data": tokens | {"tokenizer": None, "eval_fraction": None},
        "batch": {"train_batch_size": batch_size, "micro_batch_size": 1},
        "backend": {"compile": False},
        "train": {"checkpoint_every": None},
    }


def _plan(recipe: Recipe, output_dir: Path, size: int) -> Plan:
    return plan_recipe(write_recipe(recipe, output_dir), [], Ranks(size, "benchmark"))


@contextmanager
def _played_world(size: int) -> Iterator[World]:
    dist.init_process_group("fake", store=FakeStore(), rank=PLAYED_RANK, world_size=size)
    try:
        yield World(PLAYED_RANK, size, torch.device("cpu"), dist.HashStore(), timedelta(hours=1))
    finally:
        dist.destroy_process_group()


class _Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += func.namespace == "c10d"
        return func(*args, **kwargs or {})


def _collectives(recipe: Recipe, world: World, output_dir: Path) -> int:
    write_recipe(recipe, output_dir)
    loop = OurLoop(recipe, world, output_dir)
    with patch.object(
        Lockstep, "failed_checks", return_value=0
    ):  # the absent ranks' checksums would cancel this one's
        loop(1)
        with _Collectives() as collectives:
            loop(1)
    return collectives.count


def _set_up(plan: Plan, world: World, folder: Path, toy: bool) -> dict[str, float]:
    manifest = Manifest.read(folder)
    share = sum(manifest.files[rank_file(rank)]["size"] for rank in range(manifest.world_size)) / world.size
    index = sum((folder / name).stat().st_size for name in (INDEX, MANIFEST))
    held, read = (world.size == 8, world.size > 2) if toy else (share <= MOST_HELD, share <= MOST_READ)
    figures, other_bytes = {}, 0
    if held:
        with _metered(folder) as meter:
            prepare(plan, world, RunOptions(resume="never"), Path(plan.recipe.output_dir))
        figures["start (held), CPU s"] = meter.seconds
        other_bytes = meter.bytes  # any set-up reads these: the data, and packages' metadata
    with _metered(folder) as meter:
        if held:
            prepare(plan, world, RunOptions(resume=str(folder)), Path(plan.recipe.output_dir))
        elif read:
            (checkpoint := Checkpoint(folder)).verify(world.rank, world.size)
            _read_share(checkpoint, world)
        else:
            _count_share(Checkpoint(folder), world, meter)
    return figures | {
        f"resume ({'held' if held else 'dropped' if read else 'counted'}), CPU s": meter.seconds,
        "files opened": len(meter.opened),
        "share, MB": share / 1e6,
        "index, MB": index / 1e6,
        "read, MB": (meter.bytes - other_bytes) / 1e6,
        "allowed, MB": (2 * share + index + manifest.files[rank_file(0)]["block_size"]) / 1e6,
    }


@dataclass
class _Meter:
    seconds: float = 0.0
    bytes: int = 0
    opened: list[str] = field(default_factory=list)  # a file that is opened twice is listed twice


@contextmanager
def _metered(folder: Path) -> Iterator[_Meter]:
    """Counts all bytes that the process reads, and the files that it opens in `folder`."""
    meter, process, listening = _Meter(), psutil.Process(), True

    def listen(event: str, arguments: tuple[Any, ...]) -> None:
        if listening and event == "open" and str(arguments[0]).startswith(str(folder)):
            meter.opened.append(str(arguments[0]))

    sys.addaudithook(listen)
    started, read = time.process_time(), process.io_counters().read_chars
    yield meter
    listening = False
    meter.seconds = time.process_time() - started
    meter.bytes += process.io_counters().read_chars - read


def _read_share(checkpoint: Checkpoint, world: World) -> None:
    for name, elements in _rows(checkpoint.manifest.model.shapes, world.rank, world.size).items():
        for section in (WEIGHT, STATE):
            checkpoint.read_range(name, elements.start, elements.stop, section)


def _count_share(checkpoint: Checkpoint, world: World, meter: _Meter) -> None:
    def count(_descriptor: int, targets: list[memoryview], _offset: int) -> int:
        meter.bytes += len(targets[0])
        return len(targets[0])

    for name, blocks in share_of_blocks(files := checkpoint.manifest.files, world.rank, world.size).items():
        size, block = files[name]["size"], files[name]["block_size"]
        meter.bytes += min(size, blocks.stop * block) - blocks.start * block
        meter.opened.append(name)
    with patch("os.preadv", count):
        _read_share(checkpoint, world)


def _rows(shapes: Shapes, rank: int, size: int) -> dict[str, range]:
    """What FSDP gives a rank."""
    return {
        name: range(*(row * prod(shape[1:]) for row in even_range(shape[0], rank, size)))
        for name, shape in shapes.items()
    }


def _sparse_checkpoint(plan: Plan, folder: Path) -> Path:
    """Zeros for every weight and for AdamW's state. Ranks whose ranges are as long share one file."""
    folder.mkdir()
    data, blueprint = open_task(plan.recipe)
    model, size = describe_model(blueprint), plan.world_size
    receipts: list[Receipt] = []
    firsts: dict[tuple[tuple[int, bool], ...], int] = {}
    for rank in range(size):
        rows = _rows(model.shapes, rank, size)
        first = firsts.setdefault(tuple((len(r), r.start == rank * len(r)) for r in rows.values()), rank)
        if first == rank:
            receipts.append(_write_sparse(folder / rank_file(rank), rows, rank, size))
            continue
        (folder / rank_file(rank)).hardlink_to(folder / rank_file(first))
        holders = {
            section: (table, holder | {"rank": rank, "shard": rank})
            for section, (table, holder) in receipts[first].holders.items()
        }
        receipts.append(replace(receipts[first], holders=holders))
    identity = run_identity(plan.recipe, plan.train_batch_size, data.fingerprint)
    complete(folder, Manifest(identity, model, list(model.shapes), size, Progress(step=1)), receipts)
    return folder


def _write_sparse(path: Path, rows: dict[str, range], rank: int, size: int) -> Receipt:
    def zeros(*shape: int) -> torch.Tensor:
        return torch.empty(shape, device="meta")

    def state(length: int) -> dict[str, Any]:
        own = {"step": zeros(), "exp_avg": zeros(length), "exp_avg_sq": zeros(length)}
        return {"own": own, "group": {}, "shared": {}, "attributes": {}}

    snapshot = Snapshot(rank, size)
    for section, value in ((WEIGHT, zeros), (STATE, state)):
        ranges = {Range(name, r.start, r.stop): value(len(r)) for name, r in rows.items()}
        snapshot.add_ranges(section, ranges, Placement(shard=rank))
    file = snapshot.file()
    with path.open("wb") as output:
        output.write(file.header)
        output.truncate(file.size)
    stored = checksums([np.memmap(path, mode="r").data], block_size_for(file.size, size))
    return Receipt.of(snapshot, stored, lambda _: True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), bool(int(sys.argv[2])))
