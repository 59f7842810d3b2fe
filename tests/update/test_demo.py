"""DeMo: the result depends on the number of replicas, and on nothing else in the layout."""

import json

import pytest
import torch

from shardtrain.optim import DeMo
from tests.support import tasks
from tests.support.ranks import BACKENDS, ROOT, TASKS, recipe, train_all
from tests.support.simulated_demo import simulated_demo

pytestmark = pytest.mark.slow

CASES = {case["name"]: case for case in json.loads((ROOT / "tests/cases/demo.json").read_text())}
OPTIONS = {
    "lr": 0.01,
    "weight_decay": 0.0,
    "compression_decay": 0.9,
    "compression_topk": 3,
    "compression_chunk": 4,
}
DEMO = recipe(optimizer={"name": "demo"} | OPTIONS, batch={"micro_batch_size": 1})
NO_VECTORS = {
    "model": {"factory": f"{TASKS}:square", "loss": f"{TASKS}:squared_error", "args": {"size": 1}},
    "data": {"factory": f"{TASKS}:gaussian", "args": {"size": 1}, "shuffle": False},
    "batch": {"train_batch_size": 8},
    "optimizer": {"name": "demo", "weight_decay": 0.1},
    "train": {"steps": 1},
}


def reference_case(case, backend):
    return {
        "model": {
            "factory": f"{TASKS}:demo_case_model",
            "loss": f"{TASKS}:weighted_sum",
            "args": {"name": case["name"]},
        },
        "data": {"factory": f"{TASKS}:demo_case_gradients", "args": {"name": case["name"]}, "shuffle": False},
        "batch": {"train_batch_size": case["replicas"], "micro_batch_size": 1, "uneven": True},
        "backend": backend | {"replicas": case["replicas"]},
        "optimizer": {"name": "demo", "decay_norm_and_bias": True} | case["options"],
        "train": {"epochs": 1},
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    by_ranks = {
        2: {
            "two-ranks": recipe(DEMO, backend={"replicas": 2}),
            "one-replica": recipe(DEMO, backend=BACKENDS["fsdp"] | {"replicas": 1}),
        },
        3: {},
        4: {},
    }
    for label, backend in BACKENDS.items():
        backend = backend | {"replicas": 2}
        by_ranks[4][label] = recipe(
            DEMO, backend=backend, model={"loss": f"{TASKS}:witnessing_loss"}, batch={"micro_batch_size": 3}
        )
        by_ranks[4][f"bf16-{label}"] = recipe(DEMO, backend=backend | {"precision": "bf16"})
        by_ranks[4][f"no-vectors-{label}"] = recipe(NO_VECTORS, backend=backend)
    for name, case in CASES.items():
        ranks = {1: 2, 2: 4, 3: 3}[case["replicas"]]
        by_ranks[ranks] |= {
            f"{name}-{label}": reference_case(case, BACKENDS[label]) for label in ("ddp", "fsdp", "zero2")
        }
    found = {}
    for ranks, cases in by_ranks.items():
        found |= train_all(
            tmp_path_factory.mktemp("demo"), ranks, {name.replace(" ", "_"): c for name, c in cases.items()}
        )
    return found


def share_that_differs(weights, others):
    return (
        torch.cat([((weights[name] - others[name]).abs() > 1e-5).flatten() for name in weights])
        .float()
        .mean()
    )


@pytest.mark.parametrize("label", ["ddp", "fsdp", "zero2"])
@pytest.mark.parametrize("name", CASES)
def test_a_real_run_matches_the_authors_numbers(runs, name, label):
    weight = runs[f"{name}-{label}".replace(" ", "_")].weights["weight"].flatten()
    torch.testing.assert_close(weight, torch.tensor(CASES[name]["final_weight"]), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("case", "replicas"), [("two-ranks", 2), ("one-replica", 1)])
def test_matches_replicas_simulated_in_one_process(runs, case, replicas):
    weights, norms = simulated_demo(replicas, OPTIONS)
    assert share_that_differs(runs[case].weights, weights) < 1e-3
    assert runs[case].column("grad_norm") == pytest.approx(norms, rel=1e-5)


@pytest.mark.parametrize("label", BACKENDS)
def test_two_replicas_of_two_shards_give_the_weights_of_two_ranks(runs, label):
    assert share_that_differs(runs[label].weights, runs["two-ranks"].weights) < 1e-3
    assert runs[label].column("grad_norm") == pytest.approx(runs["two-ranks"].column("grad_norm"), rel=1e-5)
    assert runs[f"bf16-{label}"].column("loss") == pytest.approx(runs["two-ranks"].column("loss"), rel=0.02)


@pytest.mark.parametrize("label", BACKENDS)
def test_replicas_stay_bit_identical(runs, label):
    assert runs[label].error is None  # its loss compares the ranks' weights at every pass
    assert len(runs[label].column("loss")) == 4


@pytest.mark.parametrize("label", BACKENDS)
def test_the_norm_is_right_with_no_vectors_and_an_empty_shard(runs, label):
    torch.manual_seed(0)
    model, rows, norms = tasks.square(1), torch.stack(tasks.gaussian("train", 1)[:8]), []
    for part in rows.chunk(2):
        norms += (
            torch.autograd.grad(tasks.squared_error(model, part), model[0].weight)[0].abs().flatten().tolist()
        )
    assert runs[f"no-vectors-{label}"].column("grad_norm") == pytest.approx([sum(norms) / 2], rel=1e-5)


@pytest.mark.parametrize("label", BACKENDS)
def test_sync_bytes_is_a_whole_replicas_payload(runs, label):
    payload = sum(
        DeMo.payload_bytes(p.shape, OPTIONS) for p in tasks.Awkward().parameters() if p.requires_grad
    )
    assert runs[label].column("sync_bytes") == pytest.approx([payload] * 4, abs=8)
    assert "of an all-reduce" in runs[label].log
    assert runs["one-replica"].column("sync_bytes") == [0] * 4
