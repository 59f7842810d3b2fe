"""Faults that users of other trainers have reported, each on two ranks of every backend."""

import pytest
import torch

from tests.support.oracle import assert_matches, plain_loop
from tests.support.ranks import BACKENDS, TASKS, recipe, train_all

pytestmark = pytest.mark.slow
on_every_backend = pytest.mark.parametrize("label", BACKENDS)


def gradients(rows, batch=2, **train):
    """A two-element model whose gradient is the mean of a step's rows, under SGD at a rate of 1."""
    return {
        "model": {"factory": f"{TASKS}:Vector", "loss": f"{TASKS}:mean_output"},
        "data": {"factory": f"{TASKS}:given", "args": {"rows": rows}, "shuffle": False},
        "batch": {"train_batch_size": batch, "micro_batch_size": 1},
        "optimizer": {"name": "sgd", "lr": 1.0},
        "train": train or {"epochs": 1},
    }


def two_heads(run):
    return recipe(
        model={"factory": f"{TASKS}:TwoHeads", "loss": f"{TASKS}:head_loss"},
        data={"factory": f"{TASKS}:heads_in_runs", "args": {"run": run}},
        batch={"train_batch_size": 4},
    )


def stream(**args):
    data = {"factory": f"{TASKS}:stream", "args": args}
    return recipe(data=data, batch={"micro_batch_size": 2}, train={"steps": None, "epochs": 2})


FP16 = {"precision": "fp16", "loss_scale": 4}
EVERYWHERE = {
    "clip-large": gradients([[3, 4]] * 2, epochs=1, max_grad_norm=1),
    "clip-small": gradients([[0.06, 0.08]] * 2, epochs=1, max_grad_norm=1),
    "clip-omitted": gradients([[30, 40]] * 2),
    "short-window": gradients([[3, 4]] * 9, batch=4, epochs=3),
    "heads-by-step": two_heads(run=4),
    "heads-by-rank": two_heads(run=2),
    "heads-by-pass": two_heads(run=1),
    # Only the second element, which is rank 1's shard, overflows, and only in the second step.
    "overflow": recipe(gradients([[1, 1]] * 2 + [[1, 1], [1, 6e4]] + [[1, 1]] * 2), backend=FP16),
    "always-infinite": recipe(gradients([[1, "inf"]] * 2, steps=99), backend=FP16),
    "stream": stream(),
    "idle-groups": recipe(
        optimizer=recipe()["optimizer"]
        | {"groups": [{"match": "frozen.*", "lr": 1}, {"match": "nothing", "lr": 1}]},
        batch={"micro_batch_size": 6},
    ),
}
ONCE = {
    "clip-zero": gradients([[30, 40]] * 2, epochs=1, max_grad_norm=0),
    "nan": gradients([[1, "nan"]] * 2, steps=99),
    "schedule": recipe(gradients([[1, 1]] * 2, steps=100), schedule={"name": "linear", "warmup_steps": 10}),
    "presharded": stream(lengths=[9, 4]),
    "group-rate": recipe(optimizer={"name": "sgd", "lr": 0.0, "groups": [{"match": "head.*", "lr": 0.1}]}),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    cases = {
        f"{name}-{label}": recipe(content, backend=backend)
        for name, content in EVERYWHERE.items()
        for label, backend in BACKENDS.items()
    }
    return train_all(tmp_path_factory.mktemp("faults"), 2, cases | ONCE)


def weight(run):
    return run.weights["weight"].tolist()


@on_every_backend
def test_clipping_uses_the_global_norm_and_only_shrinks(runs, label):
    assert runs[f"clip-large-{label}"].column("grad_norm") == pytest.approx([5])
    assert weight(runs[f"clip-large-{label}"]) == pytest.approx([-0.6, -0.8], abs=1e-6)
    assert weight(runs[f"clip-small-{label}"]) == pytest.approx([-0.06, -0.08])


@on_every_backend
def test_no_clipping_unless_asked(runs, label):
    assert weight(runs[f"clip-omitted-{label}"]) == weight(runs["clip-zero"]) == [-30, -40]


@on_every_backend
def test_a_short_last_window_has_full_weight_and_every_planned_step_runs(runs, label):
    run = runs[f"short-window-{label}"]
    assert run.column("grad_norm") == pytest.approx([5] * 9)
    assert run.column("samples") == [4, 8, 9, 13, 17, 18, 22, 26, 27]
    assert run.column("epoch") == [1, 1, 1, 2, 2, 2, 3, 3, 3]


@on_every_backend
@pytest.mark.parametrize("case", ["heads-by-step", "heads-by-pass"])
def test_a_parameter_that_no_rank_used_is_left_alone(runs, label, case):
    assert_matches(runs[f"{case}-{label}"], plain_loop(EVERYWHERE[case], together=1))


@on_every_backend
def test_a_different_head_on_each_rank_matches_or_is_refused_by_name(runs, label):
    run = runs[f"heads-by-rank-{label}"]
    if label in ("zero2", "zero3"):
        assert "rank 0 uses heads.0.weight where rank 1 skips" in run.error
    else:
        assert_matches(run, plain_loop(EVERYWHERE["heads-by-rank"], together=1))


@on_every_backend
def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks(runs, label):
    run = runs[f"overflow-{label}"]
    assert weight(run) == [-2, -2]
    assert run.column("loss_scale") == [4, 2, 2]
    assert run.column("skipped") == [True]


@on_every_backend
def test_steps_that_stay_infinite_end_the_run(runs, label):
    assert "5 steps in a row" in runs[f"always-infinite-{label}"].error


def test_a_loss_that_stays_nan_ends_the_run_and_leaves_valid_json(runs):
    assert "5 steps in a row" in runs["nan"].error
    assert runs["nan"].column("loss") == [None] * 5


def test_the_schedule_advances_once_a_step_on_any_rank_count(runs):
    expected = [step / 10 for step in range(1, 11)] + [1 - done / 90 for done in range(90)]
    assert runs["schedule"].column("lr") == pytest.approx(expected)
    assert weight(runs["schedule"]) == pytest.approx([-sum(expected)] * 2)


@on_every_backend
def test_a_stream_trains_like_the_same_samples_in_a_list(runs, label):
    assert_matches(runs[f"stream-{label}"], plain_loop(EVERYWHERE["stream"]))


def test_ranks_whose_streams_differ_in_length_end_together_and_lose_nothing(runs):
    assert runs["presharded"].error is None
    assert runs["presharded"].column("samples")[-1] == 2 * (9 + 4)


@on_every_backend
def test_an_empty_or_frozen_group_is_harmless(runs, label):
    assert_matches(runs[f"idle-groups-{label}"], plain_loop(recipe()))
    assert "'nothing' matches no parameter" in runs[f"idle-groups-{label}"].log


def test_a_group_matches_a_tied_parameter_by_either_name(runs):
    initial = plain_loop(recipe()).initial
    moved = {
        name for name, value in runs["group-rate"].weights.items() if not torch.equal(value, initial[name])
    }
    assert moved == {"head.weight", "tokens.weight"}
