"""A stream that has `state_dict` resumes with the same samples, and without being read again."""

import random
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from shardtrain.checkpoint.snapshot import Snapshot
from shardtrain.data.loading.stream_reader import SHUFFLE_BUFFER
from shardtrain.training.resuming.data import StreamBookmarks
from tests.data.support import feed_of, real
from tests.support.oracle import largest_gap
from tests.support.ranks import BACKENDS, train_all


class Stateful(IterableDataset):
    """As many people write it: a loaded state also shortens the epochs after it."""

    def __init__(self, size, log, lag, sharded, tokens):
        self.size, self.log, self.lag, self.sharded, self.tokens = size, log, lag, sharded, tokens
        self.start = self.place = 0

    def __iter__(self):
        worker = get_worker_info() or SimpleNamespace(id=0, num_workers=1)
        numbers = range(worker.id * 50, self.size)[worker.id :: worker.num_workers]
        if self.sharded:
            numbers = numbers[dist.get_rank() :: dist.get_world_size()]
        for place, number in enumerate(numbers[self.start :], self.start + 1):
            self.place = place
            with open(self.log, "a") as file:  # noqa: PTH123
                file.write(".")
            ids = torch.tensor([number // 256, number % 256, random.randrange(256)])
            yield {"input_ids": ids} if self.tokens else ids

    def state_dict(self):
        return {"place": self.place - self.lag}

    def load_state_dict(self, state):
        self.start = state["place"]


def stateful(split, log, size=3000, lag=0, sharded=False, tokens=False):
    return Stateful(size, log, lag, sharded, tokens) if split == "train" else None


def of_datasets(split, shuffled):
    import datasets

    rows = datasets.Dataset.from_dict({"n": range(3000)}).to_iterable_dataset(num_shards=4)
    return (rows.shuffle(seed=0, buffer_size=300) if shuffled else rows) if split == "train" else None


def numbers(rows):
    return torch.tensor([row["n"] for row in rows])


def resumed_after(step, keys, when_resumed=lambda: None):
    """The steps that were to come, and those of a new feed that has only what a checkpoint holds."""
    feed, snapshot = feed_of(100, 100, epochs=2, **keys), Snapshot(0, 1)
    batches = feed.train()
    last = list(islice(batches, step))[-1]
    StreamBookmarks(feed).save(snapshot)
    rest = [real(batch.micro_batches) for batch in batches]
    checkpoint = SimpleNamespace(
        manifest=SimpleNamespace(
            world_size=1, progress=SimpleNamespace(step=step, data_position=last.position)
        ),
        read_tensors=lambda section, rank: {"bookmark": snapshot.tensors["stream/bookmark"]},
    )
    when_resumed()
    StreamBookmarks(feed := feed_of(100, 100, epochs=2, **keys)).load(checkpoint)
    when_resumed()
    return rest, [real(batch.micro_batches) for batch in feed.train()]


@pytest.mark.parametrize(
    ("step", "shuffle", "workers"),
    [(15, True, 0), (25, True, 0), (30, False, 0), (11, True, 2), (29, False, 2)],
)
def test_a_resume_reads_a_few_samples_and_goes_on_as_the_run_would_have(
    tmp_path, warnings, step, shuffle, workers
):
    log, sizes = tmp_path / "log", []
    keys = {"factory": f"{__name__}:stateful", "args": {"log": log}, "shuffle": shuffle, "workers": workers}
    rest, resumed = resumed_after(step, keys, lambda: sizes.append(log.stat().st_size))
    assert resumed == rest and len(rest) == 60 - step
    assert sizes[1] - sizes[0] <= (700 if workers else 100) and warnings == []


def test_a_state_that_is_off_by_one_is_found_out_and_the_stream_is_read_again(tmp_path, warnings):
    rest, resumed = resumed_after(
        15, {"factory": f"{__name__}:stateful", "args": {"log": tmp_path / "log", "lag": 1}}
    )
    assert resumed == rest and "read again" in warnings[0]


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_stream_of_datasets_resumes_exactly_even_where_its_state_drops_a_buffer(warnings, shuffled):
    pytest.importorskip("datasets")
    keys = {
        "factory": f"{__name__}:of_datasets",
        "args": {"shuffled": shuffled},
        "collate": f"{__name__}:numbers",
    }
    rest, resumed = resumed_after(12, keys)
    assert resumed == rest and bool(warnings) == shuffled


@pytest.mark.slow
def test_whole_and_sharded_streams_resume_from_their_checkpoints(tmp_path):
    recipes = {}
    for name, backend in (("whole", "ddp"), ("sharded", "fsdp")):
        content = {
            "model": {"name": "gpt", "args": {"dim": 8, "layers": 1, "heads": 1}},
            "backend": BACKENDS[backend],
            "batch": {"train_batch_size": 400},
            "optimizer": {"name": "sgd", "lr": 0.1},
            "train": {"steps": 4},
        }
        for leg, folder in (("straight", "straight"), ("stopped", "run"), ("resumed", "run")):
            args = {"log": str(tmp_path / f"{name}-{leg}.log"), "sharded": name == "sharded", "tokens": True}
            recipes[f"{name}-{leg}"] = content | {
                "output_dir": str(tmp_path / f"{name}-{folder}"),
                "data": {"factory": f"{__name__}:stateful", "args": args | {"size": 9000}},
                "options": {"stop_after": 3 if leg == "stopped" else None, "allow_changes": True},
            }
    runs = train_all(tmp_path, 2, recipes)
    for name in ("whole", "sharded"):
        assert largest_gap(runs[f"{name}-resumed"].weights, runs[f"{name}-straight"].weights) < 1e-6
        read = (tmp_path / f"{name}-resumed.log").stat().st_size
        assert read < 2 * (400 + 150) + SHUFFLE_BUFFER  # a check before training looks at the start
