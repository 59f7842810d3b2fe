"""DPO and distillation on real ranks, beside plain loops."""

import math

import pytest
import torch

from shardtrain.checkpoint.reader import Checkpoint
from tests.support.frozen import HELD_OUT, base_recipes, distill_loss, dpo_loss, load_model, plain_loop
from tests.support.oracle import assert_matches
from tests.support.ranks import BACKENDS, recipe, train_all

pytestmark = pytest.mark.slow

CASES = [("dpo", backend) for backend in BACKENDS if backend != "zero0"] + [
    ("distill", name) for name in ("ddp", "fsdp", "zero2", "zero3")
]
LORA = {"lora": {"r": 2, "alpha": 8}}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return base_recipes(tmp_path_factory.mktemp("files"))


@pytest.fixture(scope="module")
def expected(bases):
    return {task: plain_loop(base) for task, base in bases.items()}


@pytest.fixture(scope="module")
def runs(bases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    recipes = {f"{task}-{name}": recipe(bases[task], backend=BACKENDS[name]) for task, name in CASES}
    for task, base in bases.items():
        shared = {"output_dir": str(folder / f"{task}-resumed")}
        recipes[f"{task}-paused"] = recipe(
            base, backend=BACKENDS["zero1"], options={"stop_after": 2}, **shared
        )
        recomputing = BACKENDS["fsdp"] | {"activation_checkpointing": True}
        recipes[f"{task}-resumed"] = recipe(base, backend=recomputing, **shared)
    for name in ("ddp", "fsdp", "zero3"):
        recipes[f"lora-{name}"] = recipe(bases["dpo"], model=LORA, backend=BACKENDS[name])
    for name in ("ddp", "fsdp", "zero2", "zero3"):
        halved = BACKENDS[name] | {"precision": "bf16"}
        recipes[f"bf16-{name}"] = recipe(bases["dpo"], backend=halved, train={"steps": 1})
    recipes["packed"] = recipe(
        bases["distill"], data={"pack": True}, backend=BACKENDS["fsdp"], train={"steps": 1}
    )
    return train_all(folder, 2, recipes, main="tests.support.chunked_ranks")


@pytest.mark.parametrize(("task", "case"), [*CASES, ("dpo", "resumed"), ("distill", "resumed")])
def test_it_matches_a_plain_loop(runs, expected, task, case):
    run, (trajectory, metrics) = runs[f"{task}-{case}"], expected[task]
    assert_matches(run, trajectory)
    assert {name: run.column(name)[-1] for name in metrics} == pytest.approx(metrics, abs=1e-5)


@pytest.mark.parametrize("task", ["dpo", "distill"])
def test_no_checkpoint_holds_the_frozen_model(runs, expected, task):
    [last] = (runs[f"{task}-fsdp"].folder / "checkpoints").glob("step-*4")
    stored = Checkpoint(last).manifest.model.shapes
    assert stored.keys() == expected[task][0].weights.keys()


@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero3"])
def test_with_lora_the_reference_is_the_base_model(runs, bases, backend):
    run = runs[f"lora-{backend}"]
    assert run.error is None
    loss, metrics = dpo_loss(
        load_model(run.folder / "final"), load_model(bases["dpo"]["model"]["hf"]), HELD_OUT
    )
    assert abs(metrics["reward_margin"]) > 1e-3
    assert run.column("eval_loss")[-1] == pytest.approx(loss.item(), abs=1e-5)
    torch.testing.assert_close(
        run.column("grad_norm"), runs["lora-ddp"].column("grad_norm"), atol=1e-5, rtol=1e-5
    )


@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero2", "zero3"])
def test_in_16_bits_the_reference_rounds_as_the_model_does(runs, backend):
    run = runs[f"bf16-{backend}"]
    assert run.error is None
    assert run.column("reward_margin") == [0] and run.column("loss") == pytest.approx([math.log(2)])


def test_a_teacher_keeps_packed_chats_apart(runs, bases):
    run = runs["packed"]
    assert run.error is None and "could not be checked" not in run.log
    loss, _ = distill_loss(
        load_model(run.folder / "final"), load_model(bases["distill"]["task"]["teacher"]), HELD_OUT
    )
    assert run.column("eval_loss")[-1] == pytest.approx(loss.item(), abs=1e-5)


def test_the_frozen_model_is_sharded_with_the_trained_one_and_lora_needs_none(runs, bases):
    whole = 4 * load_model(bases["distill"]["task"]["teacher"]).num_parameters()
    for name, held in {"ddp": whole, "zero2": whole, "fsdp": whole // 2, "zero3": whole // 2}.items():
        assert f"frozen bytes: {held}." in runs[f"distill-{name}"].log
    assert "frozen bytes: 0." in runs["lora-fsdp"].log
