"""A stopped run goes on as if it had never stopped, on the same layout or any other."""

from itertools import permutations

import pytest
import torch
from safetensors import safe_open

from shardtrain.checkpoint.format import STATE
from shardtrain.checkpoint.reader import Checkpoint
from tests.support.oracle import largest_gap, plain_loop
from tests.support.ranks import BACKENDS, TASKS, recipe, train_all

pytestmark = pytest.mark.slow

BLOCKS = {"max_preconditioner_dim": 5, "precondition_frequency": 2, "eps": 1e-4}
OPTIMIZERS = {
    "adamw": {"name": "adamw", "lr": 0.01, "weight_decay": 0.1},
    "sgd": {"name": "sgd", "lr": 0.1, "momentum": 0.9},
    "shampoo": {"name": "shampoo", "start_preconditioning_step": 2} | BLOCKS,
    "soap": {"name": "soap"} | BLOCKS,
    "muon": {"name": "muon"},
    "demo": {"name": "demo", "compression_topk": 3, "compression_chunk": 4},
    "adafactor": {"factory": "torch.optim:Adafactor"},
    "third-party": {"factory": f"{TASKS}:CountingMomentum"},
}
# Shuffled, augmented and with dropout; an epoch is three steps.
NOISY = recipe(
    model={"args": {"dropout": 0.2}},
    data={"shuffle": True, "args": {"augment": True}},
    batch={"micro_batch_size": 2},
    schedule={"name": "cosine", "warmup_steps": 2},
    train={"steps": 7, "eval_every": 2},
)
WITH_BATCH_NORM = recipe(NOISY, model={"args": {"dropout": 0.2, "batch_norm": True}})

SAME_LAYOUT = (
    {
        f"{name}-ddp": recipe(WITH_BATCH_NORM, optimizer=optimizer, batch={"micro_batch_size": 4})
        for name, optimizer in OPTIMIZERS.items()
    }
    | {
        "demo-ddp": recipe(
            WITH_BATCH_NORM,
            optimizer=OPTIMIZERS["demo"],
            batch={"micro_batch_size": 4},
            backend={"replicas": 3},
        )
    }
    | {f"adamw-{label}": recipe(WITH_BATCH_NORM, backend=backend) for label, backend in BACKENDS.items()}
    | {
        f"{name}-{label}-{precision}": recipe(
            NOISY, optimizer=OPTIMIZERS[name], backend=BACKENDS[label] | {"precision": precision}
        )
        for name, label, precision in [
            ("soap", "zero2", "bf16"),
            ("shampoo", "fsdp", "fp16"),
            ("muon", "zero3", "bf16"),
        ]
    }
    | {"stream": recipe(NOISY, data={"factory": f"{TASKS}:stream", "args": {}, "shuffle": False})}
)


def stopping(content, folder, step=None, **options):
    return content | {"output_dir": str(folder), "options": {"stop_after": step} | options}


@pytest.fixture(scope="module")
def same_layout(tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("same"), {}
    for name, content in SAME_LAYOUT.items():
        cases[f"{name}-unbroken"] = content
        for step in (3, 5, None):  # at the end of an epoch, and inside the second
            cases[f"{name}-until-{step}"] = stopping(content, folder / name, step)
    return train_all(folder, 3, cases)


@pytest.mark.parametrize("name", SAME_LAYOUT)
def test_on_the_same_layout_a_resumed_run_is_bit_identical(same_layout, name):
    unbroken, resumed = same_layout[f"{name}-unbroken"], same_layout[f"{name}-until-None"]
    assert "Resuming after step 5" in resumed.log
    assert largest_gap(resumed.weights, unbroken.weights) == 0
    for key in ("step", "loss", "grad_norm", "lr", "samples", "eval_loss"):
        assert resumed.column(key) == unbroken.column(key)


LABELS = list(BACKENDS)
# The four ways to cut a parameter: not at all, in fragments of a flat buffer, by rows and evenly.
CUTS = [("ddp", "zero0"), ("zero1", "zero2"), ("fsdp",), ("zero3",)]
MOVES = [
    ("adamw", source[index % len(source)], target[index // 2 % len(target)])
    for index, (source, target) in enumerate(permutations(CUTS, 2))
] + [
    (name, LABELS[index % 6], LABELS[(index + 3) % 6])
    for index, name in enumerate(OPTIMIZERS)
    if name not in ("adamw", "demo")
]
# Three ranks need two rounds to write its 52 MB.
WIDE = recipe(
    model={"factory": f"{TASKS}:square", "args": {"size": 3600}, "loss": f"{TASKS}:squared_error"},
    data={"factory": f"{TASKS}:gaussian", "args": {"size": 3600}},
    batch={"micro_batch_size": None},
    optimizer={"name": "sgd", "lr": 0.1},
    train={"steps": 1},
)


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moved")

    def on(name, label):
        return recipe(NOISY, optimizer=OPTIMIZERS[name], backend=BACKENDS[label], train={"eval_every": None})

    def resuming(content, source, **options):
        return content | {
            "options": {"resume": str(folder / source / "checkpoints" / "step-00000004")} | options
        }

    derived = {"train_batch_size": None, "grad_accum_steps": 2}
    saves = {
        f"{name}-{source}": recipe(on(name, source), train={"checkpoint_every": 4})
        for name, source, _ in MOVES
    }
    saves["derived"] = recipe(saves["adamw-ddp"], batch=derived)
    saves["demo"] = recipe(on("demo", "ddp"), backend={"replicas": 3}, train={"checkpoint_every": 4})
    resumes = {"-".join(move): resuming(on(move[0], move[2]), f"{move[0]}-{move[1]}") for move in MOVES}
    resumes["derived-resumed"] = resuming(recipe(on("adamw", "fsdp"), batch=derived), "derived")
    on_two = recipe(on("demo", "ddp"), backend={"replicas": 2})
    resumes["demo-refused"] = resuming(on_two, "demo")
    resumes["demo-resumed"] = resuming(on_two, "demo", allow_changes=True)
    resumes["demo-unstated"] = on("demo", "ddp")
    saves["wide-stopped"] = stopping(recipe(WIDE, train={"time_limit_s": 0.001}), folder / "wide")
    resumes["wide"] = WIDE
    on_one = {"one": resuming(on("adamw", "ddp"), "adamw-zero2")}
    return train_all(folder, 3, saves) | train_all(folder, 2, resumes) | train_all(folder, 1, on_one)


@pytest.mark.parametrize(("name", "source", "target"), MOVES)
def test_saved_on_three_ranks_and_resumed_on_two_of_another_backend(moved, name, source, target):
    unbroken, resumed = moved[f"{name}-{source}"], moved[f"{name}-{source}-{target}"]
    assert resumed.column("step") == [5, 6, 7]
    assert largest_gap(resumed.weights, unbroken.weights) < 1e-5


def test_zero2_shards_resume_on_one_rank(moved):
    assert largest_gap(moved["one"].weights, moved["adamw-zero2"].weights) < 1e-5


def test_final_is_given_up_by_three_ranks_and_written_by_two(moved):
    assert "Stopped while writing" in moved["wide-stopped"].log
    assert largest_gap(moved["wide"].weights, plain_loop(WIDE).weights) < 1e-6


def test_a_derived_batch_size_is_kept_from_the_checkpoint(moved):
    assert "keeping the checkpoint's 12" in moved["derived-resumed"].log
    assert largest_gap(moved["derived-resumed"].weights, moved["derived"].weights) < 1e-5


def test_demos_replicas_follow_from_the_recipe_alone(moved):
    assert moved["demo-unstated"].error.endswith("add under `backend`:\n  replicas: 2")
    assert "backend.replicas: 3 -> 2\nPass --allow-changes" in moved["demo-refused"].error


def test_with_another_replica_count_demo_starts_from_the_mean_residual(moved):
    assert "DeMo had 3 replicas and now has 2" in moved["demo-resumed"].log
    checkpoint = Checkpoint(moved["demo"].folder / "checkpoints" / "step-00000004")
    *old, mean = (
        checkpoint.read_range("conv.weight", 0, 7 * 7 * 3, STATE, replica)["own"]["residual"]
        for replica in (0, 1, 2, None)
    )
    assert not torch.equal(old[0], old[1])
    torch.testing.assert_close(mean, sum(old) / 3)


def test_every_weight_is_stored_once_and_ranks_share_the_writing(moved):
    held = []
    for path in (moved["adamw-ddp"].folder / "checkpoints" / "step-00000004").glob("rank-*"):
        with safe_open(path, "pt") as file:
            held.append(
                sum(file.get_tensor(key).numel() for key in list(file.keys()) if key.startswith("weight/"))
            )
    assert sum(held) == 668 + 56
    assert min(held) > 0
