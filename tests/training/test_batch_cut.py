"""A result that depends on how the batch is cut is made equal, named or refused."""

from pathlib import Path

import pytest
import torch
from torch import nn

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks
from shardtrain.distributed.rendezvous import join_world
from shardtrain.training.cut.buffers import StepBuffers
from shardtrain.verify.comparison import Comparison
from tests.support import faults
from tests.support.forked import on_ranks
from tests.support.oracle import largest_gap
from tests.support.ranks import BACKENDS, recipe, shardtrain, train_all, write_recipe

FAULTS = faults.__file__
WARNING = "was derived from the number of ranks, and the result depends on it"


def having(habit, micro=None, label="ddp", **args):
    return {
        "model": {"factory": f"{FAULTS}:Model", "loss": f"{FAULTS}:loss", "args": {"habit": habit} | args},
        "data": {"factory": f"{FAULTS}:samples", "shuffle": False},
        "batch": {"train_batch_size": 8} | ({"micro_batch_size": micro, "uneven": True} if micro else {}),
        "backend": BACKENDS[label],
        "optimizer": {"name": "sgd", "lr": 0.1},
        "train": {"steps": 4},
    }


@pytest.mark.parametrize(
    ("habit", "cause"),
    [
        ("negatives", "a sample's loss depends on the others"),
        ("dropout", "draws random numbers"),
        ("noise", "draws random numbers"),
        ("batch-norm", "BatchNorm normalises"),
        ("spectral", "writes to buffers"),
    ],
)
def test_a_derived_micro_batch_that_matters_is_named_and_the_probe_leaves_no_trace(train_here, habit, cause):
    derived, stated = train_here(having(habit), "derived"), train_here(having(habit, 8), "stated")
    assert WARNING in derived.log and cause in derived.log and "Set batch.micro_batch_size: 8" in derived.log
    assert WARNING not in stated.log
    assert largest_gap(derived.weights, stated.weights) == 0


def test_a_loss_that_adds_up_gets_no_warning(train_here):
    assert "micro_batch_size:" not in train_here(having(None)).log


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
    assert run.column("samples") == [8, 16, 24, 32] and "could not be tried out" in run.log


def test_a_collate_function_that_draws_and_a_model_that_counts_its_calls_are_named(train_here):
    masked = train_here(recipe(having(None), data={"collate": f"{FAULTS}:masking"}), "masked")
    assert WARNING in masked.log and "draws random numbers" in masked.log
    counting = {"factory": f"{FAULTS}:Counting", "args": {"kind": "tensor"}}
    assert WARNING in train_here(recipe(having(None), model=counting)).log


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


def test_a_buffer_that_a_pass_writes_to_is_named_at_any_micro_batch(train_here):
    assert "writes to layers.0.parametrizations.weight.0._u" in train_here(having("spectral", 2)).log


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
REFUSED |= {f"follows-{label}": "layers.0.bias, and each rank writes something" for label in ("ddp", "zero0")}


@pytest.fixture(scope="module")
def on_three(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cut")
    cases = BATCH_NORM | {
        case: having(case.rpartition("-")[0], 2, case.rpartition("-")[2]) for case in REFUSED
    }
    of_twelve = recipe(having("dropout"), batch={"train_batch_size": 12}, train={"checkpoint_every": 2})
    return train_all(folder, 3, cases | {"derived": of_twelve, "many-passes": MANY_PASSES}), of_twelve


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
def test_zero1_in_bf16_loses_nothing_over_1024_passes(on_three, train_here):
    in_one_pass = train_here(recipe(MANY_PASSES | {"backend": {}}, batch={"micro_batch_size": 3072}))
    norms = on_three[0]["many-passes"].column("grad_norm")
    assert norms == pytest.approx(in_one_pass.column("grad_norm"), rel=2**-7)  # one rounding of bf16


@pytest.mark.slow
def test_a_resume_keeps_a_micro_batch_that_matters(on_three, train_here):
    unbroken, content = on_three[0]["derived"], on_three[1]
    resumed = train_here(content, resume=str(unbroken.folder / "checkpoints" / "step-00000002"))
    assert "Keeping the checkpoint's micro_batch_size of 4" in resumed.log
    assert largest_gap(resumed.weights, unbroken.weights) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("habit", "micro", "advice"),
    [("negatives", None, "set batch.micro_batch_size"), ("spectral", 2, "keeps state")],
)
def test_verify_compares_with_one_rank(tmp_path, warm, habit, micro, advice):
    status, output = shardtrain(
        "verify", write_recipe(tmp_path, having(habit, micro)), "--nproc=2", "--backend=ddp", env=warm
    )
    assert status == 1 and "MISMATCH" in output and advice in output, output


def test_verify_says_that_it_leaves_a_held_out_stream_out(world, tmp_path, monkeypatch):
    monkeypatch.setenv("EVALUATION_FAILS", "1")
    path = write_recipe(tmp_path, recipe(having(None, 8), data={"factory": f"{FAULTS}:Stream"}))
    comparison = Comparison(plan_recipe(path, [], detect_ranks(1)), world, steps=2)
    assert comparison.check("ddp").verdict == "ok" and "not compared" in comparison.notes[-1]
