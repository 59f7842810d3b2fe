"""`model.encode` and `model.batch_loss`: the result of one pass over the global batch, on any layout."""

from functools import partial

import pytest
import torch
from torch.utils.data import default_collate

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks
from shardtrain.errors import UserError
from shardtrain.seeds import seed_pass
from shardtrain.verify.comparison import Comparison, Verdict
from tests.support import towers
from tests.support.oracle import assert_matches, largest_gap, train
from tests.support.ranks import BACKENDS, recipe, train_all, write_recipe

CODE = towers.__file__
TOWERS = {
    "model": {"factory": f"{CODE}:Towers", "encode": f"{CODE}:encode", "batch_loss": f"{CODE}:batch_loss"},
    "data": {"factory": f"{CODE}:pairs", "shuffle": False},
    "batch": {"train_batch_size": 11, "micro_batch_size": 2, "uneven": True},
    "optimizer": {"name": "sgd", "lr": 0.3, "weight_decay": 0.1, "decay_norm_and_bias": True},
    "train": {"steps": 4, "max_grad_norm": 0.5},
}
RANDOM = recipe(TOWERS, model={"args": {"dropout": 0.3, "stateful": True}})
SEEDED = partial(seed_pass, torch.device("cpu"), 0)
DEMO = recipe(TOWERS, optimizer={"name": "demo", "lr": 1e-9}, backend={"replicas": 3})
DILOCO = recipe(
    TOWERS,
    batch={"train_batch_size": 12},
    optimizer={"name": "sgd", "lr": 0.3},
    sync={"name": "diloco", "every": 1, "lr": 1.0, "momentum": 0.0},
    backend={"replicas": 3},
    train={"steps": 3, "max_grad_norm": None},
)

EXACT = {
    **{label: recipe(TOWERS, backend=backend) for label, backend in BACKENDS.items()},
    **{
        f"one-pass-{label}": recipe(TOWERS, backend=BACKENDS[label], batch={"micro_batch_size": 4})
        for label in ("ddp", "fsdp", "zero3")
    },
    "stream": recipe(TOWERS, data={"args": {"streamed": True}}),
}
DRAWING = {
    "drawing-ddp": RANDOM,
    "drawing-fsdp": recipe(RANDOM, backend={"name": "fsdp", "activation_checkpointing": True}),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    shared = {"output_dir": str(folder / "resumed")}
    others = {
        "stopped": RANDOM | shared | {"options": {"stop_after": 2}},
        "resumed": recipe(RANDOM, backend=BACKENDS["zero2"]) | shared,
        "fp16": recipe(TOWERS, backend={"name": "fsdp", "precision": "fp16", "loss_scale": 1024}),
        "demo": DEMO,
        "diloco": DILOCO,
        "noisy": recipe(TOWERS, model={"encode": f"{CODE}:noisy_encode"}),
    }
    return train_all(folder, 3, EXACT | DRAWING | others)


@pytest.mark.slow
@pytest.mark.parametrize("layout", EXACT)
def test_matches_one_pass_over_the_global_batch(runs, layout):
    assert_matches(runs[layout], towers.plain_loop(TOWERS))
    assert runs[layout].column("rows") == pytest.approx([11, 11, 3, 11])
    assert runs[layout].column("eval_samples") == [13]


@pytest.mark.slow
@pytest.mark.parametrize("layout", [*DRAWING, "resumed"])
def test_a_pass_that_runs_twice_draws_the_same_and_counts_once_in_the_buffers(runs, layout):
    assert_matches(runs[layout], towers.plain_loop(RANDOM, SEEDED))


@pytest.mark.slow
def test_the_loss_scale_of_fp16_reaches_the_second_pass(runs):
    expected = towers.plain_loop(TOWERS)
    assert runs["fp16"].column("grad_norm") == pytest.approx(expected.grad_norms, rel=1e-2)
    assert largest_gap(runs["fp16"].weights, expected.weights) < 2e-3


@pytest.mark.slow
def test_demos_replicas_are_each_others_negatives(runs):
    expected = towers.plain_loop(recipe(TOWERS, optimizer={"lr": 1e-9}))
    assert runs["demo"].column("loss") == pytest.approx(expected.losses, abs=1e-5)


@pytest.mark.slow
def test_dilocos_replicas_each_take_their_part_as_the_whole_batch(runs):
    """With these settings, a sync is a step along the mean of the replicas' gradients."""
    torch.manual_seed(0)
    model, samples = towers.Towers(), towers.pairs("train")

    def mean_loss(starts):
        parts = (towers.encode(model, default_collate(samples[start : start + 4])) for start in starts)
        return sum(towers.batch_loss(*rows)["loss"] for rows in parts) / 3

    batches = (0, 4, 8), (12, 16, 20), (24,)  # the last leaves two replicas without a sample
    train(model, torch.optim.SGD(model.parameters(), lr=0.3), batches, 3, mean_loss)
    torch.testing.assert_close(runs["diloco"].weights, dict(model.state_dict()), atol=1e-5, rtol=0)
    assert runs["diloco"].column("rows") == pytest.approx([4, 4, 1])


@pytest.mark.slow
def test_rows_that_cannot_be_repeated_are_refused(runs):
    assert "model.encode: a micro-batch gave other rows when it was run again" in runs["noisy"].error


def test_a_trainable_tensor_that_bypasses_encode_is_refused(train_here):
    with pytest.raises(UserError, match="none of its arguments, which would never learn"):
        train_here(recipe(TOWERS, model={"batch_loss": f"{CODE}:loose_loss"}))


def test_a_derived_micro_batch_gets_no_warning_for_the_loss_alone(train_here):
    run = train_here(recipe(TOWERS, batch={"micro_batch_size": None, "grad_accum_steps": 11}))
    assert "was derived" not in run.log
    assert_matches(run, towers.plain_loop(TOWERS))


def test_verify_holds_it_to_one_graph_over_the_batch(world, tmp_path):
    plan = plan_recipe(write_recipe(tmp_path, RANDOM), [], detect_ranks(1))
    finding = Comparison(plan, world, steps=3).check("ddp")
    assert finding.verdict is Verdict.OK and finding.gap.evaluation < 1e-5
