"""A result that depends on how the batch is cut is made equal, named or refused."""

from itertools import cycle
from pathlib import Path

import pytest
import torch
from torch import nn

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks
from shardtrain.distributed.rendezvous import join_world
from shardtrain.errors import UserError
from shardtrain.models.buffers import StepBuffers
from shardtrain.preflight import harness
from shardtrain.training.inputs import open_task
from shardtrain.training.micro_batch import settle_micro_batch
from shardtrain.verify.comparison import Comparison
from tests.support import faults
from tests.support.forked import on_ranks
from tests.support.oracle import largest_gap
from tests.support.ranks import BACKENDS, recipe, shardtrain, train_all, write_recipe

FAULTS = faults.__file__


def having(habit, micro=None, label="ddp", **args):
    return {
        "model": {"factory": f"{FAULTS}:Model", "loss": f"{FAULTS}:loss", "args": {"habit": habit} | args},
        "data": {"factory": f"{FAULTS}:samples", "shuffle": False},
        "batch": {"train_batch_size": 8} | ({"micro_batch_size": micro, "uneven": True} if micro else {}),
        "backend": BACKENDS[label],
        "optimizer": {"name": "sgd", "lr": 0.1},
        "train": {"steps": 4},
    }


TIES = {
    "negatives": "a sample's loss depends on the others",
    "noise": "draws random numbers for its samples",
    "rare-drop-path": "draws random numbers for its samples",
    "batch-norm": "BatchNorm normalises",
    "spectral": "write to buffers",
    "observer": "write to buffers",
    "masking": "its collate function draws",
    "counting": "or on earlier passes",
    "streamed-negatives": "a sample's loss depends on the others",
}


def tied_by(habit, label="ddp"):
    changes = {
        "masking": {"data": {"collate": f"{FAULTS}:masking"}},
        "counting": {"model": {"factory": f"{FAULTS}:Counting", "args": {"kind": "tensor"}}},
        "streamed-negatives": {"data": {"factory": f"{FAULTS}:Stream"}},
    }.get(habit, {})
    content = having(habit.removeprefix("streamed-"), label=label)
    return recipe(content, batch={"train_batch_size": 12}, **changes)


@pytest.mark.slow
@pytest.mark.parametrize("habit", TIES)
def test_samples_that_affect_each_other_share_one_micro_batch_on_any_ranks(on_three, train_here, habit):
    stated = train_here(recipe(tied_by(habit), batch={"micro_batch_size": 12}), "stated")
    derived, three = train_here(tied_by(habit), "derived"), on_three[0][habit]
    assert largest_gap(derived.weights, stated.weights) == 0 and "micro_batch_size:" not in derived.log
    assert largest_gap(three.weights, stated.weights) < 1e-6
    assert TIES[habit] in three.log and "batch.micro_batch_size: 4 would use them all" in three.log


@pytest.mark.slow
@pytest.mark.parametrize("habit", ["plain", "dropout", "layer-drop"])
def test_samples_that_do_not_keep_every_rank_at_work(on_three, train_here, habit):
    three = on_three[0][habit]
    assert largest_gap(three.weights, train_here(tied_by(habit)).weights) < 1e-6 and "idle" not in three.log


def test_the_experiment_does_not_reach_the_state_of_a_users_module(train_here):
    from shardtrain.factories import load_factory

    calls = load_factory(f"{FAULTS}:loss", "model.loss").__globals__["calls"]
    calls.clear()
    train_here(having("remembers"))
    assert len(calls) == 4 + 1  # the steps and the evaluation


def test_the_experiment_neither_moves_nor_writes_to_open_files(train_here, tmp_path):
    def with_own_file(name, micro):
        (path := tmp_path / f"{name}.bin").write_bytes(bytes(range(256)) * 4)
        data = {"factory": f"{FAULTS}:OpenFile", "args": {"path": str(path)}}
        return train_here(recipe(having(None, micro), data=data), name), Path(f"{path}.diary").read_bytes()

    (derived, diary), (stated, usual_diary) = with_own_file("derived", None), with_own_file("stated", 8)
    assert "micro_batch_size:" not in derived.log
    assert largest_gap(derived.weights, stated.weights) == 0 and diary == usual_diary


def test_the_experiment_does_not_use_up_a_stream(train_here, tmp_path):
    for number in range(32):
        (tmp_path / f"train-{number:02d}").touch()
    data = {"factory": f"{FAULTS}:queue", "args": {"path": str(tmp_path)}}
    run = train_here(recipe(having(None), data=data, train={"steps": None, "epochs": 1}))
    assert run.column("samples") == [8, 16, 24, 32]


def test_batch_norm_under_two_names_is_not_taken_for_another_buffer(train_here):
    assert "writes to" not in train_here(having("shared-batch-norm", 4)).log


def _combine_from_different_statistics():
    world, layer = join_world(timeout_s=60), nn.BatchNorm1d(2)
    layer.running_mean.fill_(world.rank)
    buffers = StepBuffers(layer, world.everyone)
    for _ in range(40):
        buffers.begin()
        layer(torch.tensor([[1.0, 2.0], [3.0, 6.0]]))
        buffers.end(skipped=False)
    assert layer.running_mean.tolist() == pytest.approx([2, 4], abs=1e-4)


def test_batch_norm_settles_when_the_ranks_start_apart_as_from_an_old_checkpoint():
    statuses, output = on_ranks(3, _combine_from_different_statistics)
    assert statuses == [0, 0, 0], output


@pytest.mark.slow
def test_a_buffer_that_several_ranks_write_to_is_named(on_three):
    assert "writes to layers.0.parametrizations.weight.0._u" in on_three[0]["spectral-stated"].log


SIXTEEN = {"train_batch_size": 16}  # four passes on three ranks
BATCH_NORM = {
    "ddp": recipe(having("batch-norm", 4), batch=SIXTEEN),
    "idle-rank": having("batch-norm", 4, "zero2"),
    "no-momentum": recipe(having("batch-norm", 4, "fsdp", momentum=None), batch=SIXTEEN),
    "skipping": recipe(having("batch-norm", 4, "fsdp"), batch=SIXTEEN, data={"args": {"poisoned": [15]}}),
}
REFUSED = {"max-norm-ddp": "has max_norm", "max-norm-zero3": "has max_norm"} | {
    f"shrinks-{label}": "writes to the parameter layers.3.1.weight" for label in ("fsdp", "zero2")
}
MANY_PASSES = recipe(
    having(None, 1, "zero1"),
    data={"args": {"size": 3072}},
    batch={"train_batch_size": 3072},
    backend={"precision": "bf16"},
    train={"steps": 1},
)
COMMUNICATING = {"gathers": "ddp", "sync-batch-norm": "fsdp"}
REFUSED |= {f"follows-{label}": "layers.0.bias, and each rank writes something" for label in ("ddp", "zero0")}


@pytest.fixture(scope="module")
def on_three(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cut")
    cases = BATCH_NORM | {
        case: having(case.rpartition("-")[0], 2, case.rpartition("-")[2]) for case in REFUSED
    }
    habits = [*TIES, "plain", "dropout", "layer-drop"]
    cases |= {habit: tied_by(habit, label) for habit, label in zip(habits, cycle(["ddp", "fsdp", "zero2"]))}
    cases |= {habit: tied_by(habit, label) for habit, label in COMMUNICATING.items()}
    cases["gathers-stated"] = recipe(having("gathers", 2), batch={"train_batch_size": 6}, train={"steps": 1})
    cases["spectral-stated"] = having("spectral", 2)
    of_twelve = recipe(tied_by("noise"), train={"checkpoint_every": 2})
    stated = recipe(of_twelve, batch={"micro_batch_size": 4})
    return train_all(folder, 3, cases | {"stated": stated, "many-passes": MANY_PASSES}), of_twelve


@pytest.mark.slow
@pytest.mark.parametrize("case", BATCH_NORM)
def test_batch_norm_keeps_one_processs_statistics(on_three, train_here, case):
    three, one = on_three[0][case], train_here(BATCH_NORM[case] | {"backend": {}})
    assert largest_gap(three.weights, one.weights) < 1e-5
    assert three.column("eval_loss") == pytest.approx(one.column("eval_loss"), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("case", REFUSED)
def test_a_write_to_a_parameter_inside_a_block_is_refused(on_three, case):
    assert REFUSED[case] in on_three[0][case].error


@pytest.mark.slow
@pytest.mark.parametrize("habit", COMMUNICATING)
def test_code_that_would_gather_an_idle_ranks_filler_is_refused(on_three, habit):
    assert "its passes call torch.distributed" in on_three[0][habit].error


@pytest.mark.slow
def test_with_a_stated_micro_batch_it_gathers_as_under_ddp(on_three, train_here):
    whole = train_here(recipe(having("gathers"), batch={"train_batch_size": 6}, train={"steps": 1}))
    assert largest_gap(on_three[0]["gathers-stated"].weights, whole.weights) < 1e-6


@pytest.mark.slow
def test_it_is_refused_at_the_resume_of_a_single_ranks_run_too(train_here, tmp_path):
    stopped = train_here(having("gathers"), stop_after=1)
    resumed = train_all(tmp_path, 2, {"resumed": having("gathers") | {"output_dir": str(stopped.folder)}})
    assert "its passes call torch.distributed" in resumed["resumed"].error


def _try_a_large_model_on_the_first_rank(path):
    world, harness.LARGE = join_world(timeout_s=60), 0  # too large for a fork
    plan = plan_recipe(path, [], detect_ranks(2))
    with pytest.raises(UserError, match=r"call torch\.distributed"):
        settle_micro_batch(plan, *open_task(plan.recipe), world)


def test_a_trial_in_the_ranks_own_process_starts_no_collective(tmp_path):
    statuses, output = on_ranks(
        2, _try_a_large_model_on_the_first_rank, write_recipe(tmp_path, having("gathers"))
    )
    assert statuses == [0, 0], output


@pytest.mark.slow
def test_zero1_in_bf16_loses_nothing_over_1024_passes(on_three, train_here):
    in_one_pass = train_here(recipe(MANY_PASSES | {"backend": {}}, batch={"micro_batch_size": 3072}))
    norms = on_three[0]["many-passes"].column("grad_norm")
    assert norms == pytest.approx(in_one_pass.column("grad_norm"), rel=2**-7)  # one rounding of bf16


@pytest.mark.slow
def test_a_resume_keeps_a_micro_batch_that_matters(on_three, train_here):
    unbroken, content = on_three[0]["stated"], on_three[1]
    resumed = train_here(content, resume=str(unbroken.folder / "checkpoints" / "step-00000002"))
    assert "Keeping the checkpoint's micro_batch_size of 4" in resumed.log
    assert largest_gap(resumed.weights, unbroken.weights) < 1e-6
    with pytest.raises(UserError, match="micro_batch_size: 4 -> 6, and the result depends on it"):
        train_here(recipe(content, batch={"micro_batch_size": 6}), "other", resume=str(unbroken.folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("habit", "micro", "matches"),
    [("negatives", None, True), ("dropout", None, True), ("spectral", 2, False)],
)
def test_verify_compares_with_one_rank(tmp_path, warm, habit, micro, matches):
    status, output = shardtrain(
        "verify", write_recipe(tmp_path, having(habit, micro)), "--nproc=2", "--backend=ddp", env=warm
    )
    assert (status, "MISMATCH" in output, "keeps state" in output) == (not matches,) * 3, output


def test_verify_says_that_it_leaves_a_held_out_stream_out(world, tmp_path, monkeypatch):
    monkeypatch.setenv("EVALUATION_FAILS", "1")
    path = write_recipe(tmp_path, recipe(having(None, 8), data={"factory": f"{FAULTS}:Stream"}))
    comparison = Comparison(plan_recipe(path, [], detect_ranks(1)), world, steps=2)
    assert comparison.check("ddp").verdict == "ok" and "not compared" in comparison.notes[-1]
