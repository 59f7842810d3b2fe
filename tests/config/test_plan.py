import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardtrain.config import ranks as ranks_module
from shardtrain.config.batch import resolve_batch
from shardtrain.config.loading import dump_recipe
from shardtrain.config.plan import plan_recipe, resolve
from shardtrain.config.ranks import Ranks, detect_ranks, visible_gpus
from shardtrain.config.schema.recipe import BatchConfig
from shardtrain.errors import UserError
from tests.config.support import RECIPE, errors_of, load_recipe

CASES = json.loads((Path(__file__).parents[1] / "cases" / "batch.json").read_text())
SIZES = ("train_batch_size", "micro_batch_size", "grad_accum_steps")


def plan(path, size, *overrides, per_node=None):
    return plan_recipe(path, overrides, Ranks(size, "a test", per_node))


def sizes(plan):
    return tuple(getattr(plan, name) for name in SIZES)


@pytest.mark.parametrize("case", CASES)
def test_batch_sizes_resolve_as_in_deepspeed(recipe, case):
    overrides = [f"batch.{name}={'auto' if case[name] is None else case[name]}" for name in SIZES]
    if case["expected"] == "error":
        assert all(
            key.startswith("batch.") for key in errors_of(plan, recipe, case["world_size"], *overrides)
        )
    else:
        assert (
            dict(zip(SIZES, sizes(plan(recipe, case["world_size"], *overrides)), strict=True))
            == case["expected"]
        )


def test_a_batch_that_does_not_divide_is_refused_with_the_nearest_that_do(recipe):
    message = errors_of(plan, recipe, 7, "batch.train_batch_size=256")["batch.train_batch_size"].message
    assert "252 or 266" in message and "batch.uneven" in message


def test_three_sizes_that_disagree_name_the_rank_count_that_fits(recipe):
    errors = errors_of(plan, recipe, 1, "batch.train_batch_size=64", "batch.grad_accum_steps=4")
    assert "run on 8 ranks" in errors["batch.train_batch_size"].message


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.integers(1, 500), st.none() | st.integers(1, 20), st.integers(1, 6), st.integers(1, 6))
def test_an_uneven_batch_gets_the_fewest_passes_that_hold_it(train, micro, replicas, replica_size):
    ranks = replicas * replica_size
    batch = resolve_batch(BatchConfig(train_batch_size=train, micro_batch_size=micro, uneven=True), ranks)
    assert batch.train == train and batch.micro == (micro or batch.micro)
    largest_part = len(range(0, train, replicas))  # with DeMo, each replica cuts its own part
    micro_batches = range(0, largest_part, batch.micro)
    assert batch.accumulation == len(micro_batches[::replica_size])


def test_the_description_marks_what_was_derived_and_shows_clipping(recipe):
    lines = plan(recipe, 4, "batch.train_batch_size=64", "train.max_grad_norm=0.5").describe()
    assert [line.split()[0] for line in lines if "derived" in line] == ["grad_accum_steps"]
    assert "4 ranks, from a test" in lines[0]
    assert any(line.startswith("clipping") and "0.5" in line for line in lines)


@pytest.mark.parametrize(("ranks", "expected", "uneven"), [(2, (16, 2, 4), False), (3, (16, 2, 3), True)])
def test_a_resume_on_other_ranks_keeps_the_batch(recipe, write, ranks, expected, uneven):
    resumed = resolve(load_recipe(recipe, ["batch.grad_accum_steps=2"]), Ranks(ranks, "a test"), 16)
    assert sizes(resumed) == expected
    assert ("unevenly" in str(resumed.warnings[0])) == uneven
    assert sizes(plan(write(dump_recipe(resumed.resolved_recipe()), "saved.yaml"), ranks)) == expected


def test_a_stated_batch_wins_over_the_checkpoints(recipe):
    stated = load_recipe(recipe, ["batch.train_batch_size=8"])
    assert resolve(stated, Ranks(2, "a test"), kept_batch_size=16).train_batch_size == 8


@pytest.mark.parametrize(
    ("overrides", "replicas", "stage"),
    [
        ([], 8, None),
        (["backend.name=fsdp"], 1, None),
        (["backend.name=deepspeed"], 1, 2),
        (["backend.name=deepspeed", "backend.stage=0", "backend.replicas=4"], 4, 0),
        (["optimizer.name=demo"], 8, None),
        (["optimizer.name=demo", "backend.replicas=2"], 2, None),
        (["optimizer.name=demo", "backend.name=fsdp"], 2, None),
    ],
)
def test_layout_on_two_nodes_of_four(recipe, overrides, replicas, stage):
    planned = plan(recipe, 8, *overrides, per_node=4)
    assert (planned.replicas, planned.stage, planned.warnings) == (replicas, stage, [])
    assert planned.local_gradients == ("optimizer.name=demo" in overrides)


def test_replicas_that_cannot_be_honoured_are_refused(recipe):
    errors = errors_of(plan, recipe, 6, "backend.name=fsdp", "backend.replicas=4")
    assert "1, 2, 3 or 6" in errors["backend.replicas"].message
    assert "every rank" in errors_of(plan, recipe, 6, "backend.replicas=2")["backend.replicas"].message


def test_demo_warns_of_layouts_that_waste_it(recipe):
    demo = ("optimizer.name=demo", "backend.name=fsdp")
    assert "saves nothing" in str(plan(recipe, 4, *demo).warnings)
    assert "straddle" in str(plan(recipe, 12, *demo, "backend.replicas=3", per_node=6).warnings)


def test_olmos_demo_block_works_as_typed(write):
    block = """\
optimizer:
  name: demo
  learning_rate: 3.0e-4
  weight_decay: 0.0
  eps: 1e-8
  decay_norm_and_bias: false
  decay_embeddings: false
  compression_decay: 0.99
  compression_topk: 32
  compression_chunk: 64
  metrics_log_interval: 1
"""
    planned = plan(write(RECIPE + block), 2)
    assert planned.recipe.optimizer.lr == 3e-4
    assert [(warning.key, warning.origin.line) for warning in planned.warnings] == [("optimizer.eps", 9)]


def test_every_kind_of_error_comes_at_once_with_its_line(write):
    path = write("""\
model:
  name: gpt
  args: {dim: 65}
data:
  format: text
  train: nowhere.txt
batch:
  train_batch_size: 256
  micro_batch_size: 2
backend:
  stage: 3
  replicas: 2
optimizer:
  weight_decy: 0.1
train:
  steps: many
""")
    assert {key: problem.origin.line for key, problem in errors_of(plan, path, 7).items()} == {
        "model.args.dim": 3,
        "data.train": 6,
        "batch.train_batch_size": 8,
        "backend.stage": 11,
        "backend.replicas": 12,
        "optimizer.weight_decy": 14,
        "train.steps": 16,
    }


@pytest.fixture
def machine(monkeypatch):
    def set_up(gpus=0, **environment):
        monkeypatch.setattr(ranks_module, "_installed_gpus", lambda: gpus)
        monkeypatch.setattr(ranks_module.os, "environ", environment)

    return set_up


def test_ranks_come_from_the_flag_then_the_launcher_then_the_gpus(machine):
    machine(gpus=4, WORLD_SIZE="8", LOCAL_WORLD_SIZE="4", TORCHELASTIC_RUN_ID="x")
    assert detect_ranks(3, "--nproc") == Ranks(3, "--nproc")
    assert detect_ranks() == Ranks(8, "torchrun", 4)
    machine(WORLD_SIZE="4", LOCAL_SIZE="2", CROSS_SIZE="2")
    assert detect_ranks() == Ranks(4, "deepspeed", 2)
    machine(gpus=4)
    assert detect_ranks() == Ranks(4, "visible GPUs")
    machine()
    assert detect_ranks().size == 1
    machine(WORLD_SIZE="eight")
    with pytest.raises(UserError, match="WORLD_SIZE"):
        detect_ranks()


@pytest.mark.parametrize(("chosen", "count"), [("", 0), ("-1", 0), ("2, 0", 2), ("0,9,1", 1), ("GPU-a1", 1)])
def test_cuda_visible_devices_is_read_as_cuda_reads_it(machine, chosen, count):
    machine(gpus=4, CUDA_VISIBLE_DEVICES=chosen)
    assert visible_gpus() == count
