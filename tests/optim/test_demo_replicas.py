"""DeMo on real gloo ranks. One launch runs every scenario; the tests read what each rank saved."""

from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardtrain.optim import DeMo
from tests.optim import naive
from tests.optim.support import assert_identical, assert_near, load_cases, random_grads, random_tensors, train
from tests.support.forked import Forked, finish_all

pytestmark = pytest.mark.slow

RANKS = 3
TIMEOUT_S = 120
CASES = load_cases("demo")
OPTIONS = {"lr": 0.01, "weight_decay": 0.1, "compression_decay": 0.9, "compression_topk": 5}
TILES = {(): (1, 1), (5,): (1, 5), (11, 12): (8, 6), (4, 2, 3, 3): (4, 6), (6, 7): (6, 7)}
STEPS = 4


def patchy_grads(rank):
    """No rank ever has the last gradient. The others come and go, and in step 1 rank 0 has none at all."""
    return [
        [
            None if i == 4 or (step + i + rank) % 3 == 0 or (step, rank) == (1, 0) else g
            for i, g in enumerate(grads)
        ]
        for step, grads in enumerate(random_grads(TILES, STEPS, seed=rank + 1, dtype=torch.float64))
    ]


def run_case(case, rank, group):
    optimizer = DeMo(
        [torch.tensor(case["weight"]).view(case["shape"])], process_group=group, **case["options"]
    )
    [weight] = train(optimizer, [[torch.tensor(step[rank]).view(case["shape"])] for step in case["grads"]])
    return {"weight": weight.flatten(), "bytes_sent": optimizer.bytes_sent}


def run_patchy(rank):
    optimizer = DeMo(random_tensors(TILES, dtype=torch.float64), compression_chunk=8, **OPTIONS)
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as all_gather:
        weights = train(optimizer, patchy_grads(rank))
    buffers = [call.args[1].nbytes for call in all_gather.call_args_list]
    return {"weights": weights, "buffers": buffers, "bytes_sent": optimizer.bytes_sent}


def run_rank(rank, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=TIMEOUT_S)
    )
    groups = {size: dist.new_group(list(range(size))) for size in range(1, RANKS + 1)}
    results = {c["name"]: run_case(c, rank, groups[c["replicas"]]) for c in CASES if rank < c["replicas"]}
    torch.save(results | {"patchy": run_patchy(rank)}, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    statuses, output = finish_all([Forked(run_rank, rank, folder) for rank in range(RANKS)], TIMEOUT_S)
    assert statuses == [0] * RANKS, output
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_replicas_match_the_authors_demo_and_each_other(results, case):
    first, *others = [result[case["name"]] for result in results[: case["replicas"]]]
    assert_near(first["weight"], torch.tensor(case["final_weight"]), 1e-5)
    assert_identical(others, [first] * len(others))
    assert first["bytes_sent"] == (DeMo.payload_bytes(case["shape"], case["options"]) if others else 0)


def test_replicas_that_lack_gradients_follow_the_others(results):
    grads = [patchy_grads(rank) for rank in range(RANKS)]
    expected = [
        naive.demo(weight, [[own[step][i] for own in grads] for step in range(STEPS)], tile, **OPTIONS)
        for i, (weight, tile) in enumerate(
            zip(random_tensors(TILES, dtype=torch.float64), TILES.values(), strict=True)
        )
    ]
    first, *others = [result["patchy"]["weights"] for result in results]
    assert_near(first, expected, 1e-12)
    assert_identical(others, [first] * len(others))


def test_a_step_is_one_collective_of_the_predicted_size(results):
    size = sum(DeMo.payload_bytes(shape, OPTIONS | {"compression_chunk": 8}) for shape in TILES)
    for result in results:
        assert result["patchy"]["buffers"] == [size] * STEPS
        assert result["patchy"]["bytes_sent"] == size
