"""Metrics from a user's loss, and from `predict` and `score`."""

import json
from dataclasses import replace

import pytest
import torch
from torch.utils.data import default_collate

from shardtrain.errors import UserError
from shardtrain.metric_names import is_ours
from shardtrain.reporting.report import read_run, render_report
from shardtrain.tasks.custom import UsersLoss
from shardtrain.tasks.rows import as_rows
from tests.support import scored, tasks
from tests.support.oracle import largest_gap, plain_loop
from tests.support.ranks import AWKWARD, BACKENDS, recipe, train_all

CODE = scored.__file__
SCORED = recipe(
    model={name: f"{CODE}:{name}" for name in ("loss", "predict", "score")},
    data={"factory": f"{CODE}:data"},
    batch={"micro_batch_size": 2},
)
LAYOUTS = {
    **{label: recipe(SCORED, backend=BACKENDS[label]) for label in ("ddp", "fsdp", "zero3")},
    "stream": recipe(SCORED, data={"args": {"streamed": True}}, batch={"micro_batch_size": 4}),
}
REFUSED = {"predict": "ragged_predict", "score": "failing_score"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    refused = {key: recipe(SCORED, model={key: f"{CODE}:{name}"}) for key, name in REFUSED.items()}
    return train_all(tmp_path_factory.mktemp("metrics"), 3, LAYOUTS | refused)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_loss_names_metrics_that_differ_between_ranks_passes_and_steps(runs, layout):
    run = runs[layout]
    assert largest_gap(run.weights, plain_loop(AWKWARD).weights) < 1e-5
    assert run.column("index") == pytest.approx([5.5, 17.5, 26, 5.5])
    assert run.column("twos") == [2] * 4
    assert run.column("sample 0") == [0, 0]  # and not once more for each filler
    assert run.column("sample 28") == [280]
    assert run.column("eval_index") == pytest.approx([5])
    assert run.column("eval_sample 10") == [100]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_score_gets_every_held_out_sample_once_and_in_order(runs, layout):
    run, model = runs[layout], tasks.Awkward().eval()
    model.load_state_dict(run.weights)
    logits = model(default_collate(list(scored.Streamed()))["ids"])[:, 0]
    assert (run.column("eval_in_order"), run.column("eval_rows")) == ([1], [11])
    assert run.column("eval_median@0") == pytest.approx([logits.median().item()], abs=1e-5)


@pytest.mark.slow
def test_a_fault_in_scoring_ends_every_rank_with_its_cause(runs):
    assert "model.predict: a sample's rows have the shapes [[1]] in one" in runs["predict"].error
    assert "failing_score raised ValueError: one class only" in runs["score"].error


def test_metrics_reach_the_terminal_and_the_report(train_here):
    run = train_here(SCORED)
    assert "  index 5.5  twos 2  " in run.log
    assert "  in_order 1  median@0 " in run.log
    read = read_run(run.folder)
    page = render_report([replace(read, series={k: v for k, v in read.series.items() if "sample " not in k})])
    assert all(title in page for title in ("Training twos", "Held-out median@0", "Last held-out rows"))


def test_every_key_that_the_trainer_logs_is_known_to_be_its_own(train_here):
    run = train_here(recipe(backend={"precision": "fp16"}))
    lines = map(json.loads, (run.folder / "metrics.jsonl").read_text().splitlines())
    assert [key for line in lines for key in line if not is_ours(key)] == []


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ({"box": torch.ones(())}, r"needs the `loss` to minimise, and has \['box'\]"),
        ({"loss": 1.0}, "must return a scalar tensor .* not float"),
        ({"loss": torch.ones(()), "lr": 1.0}, "'lr' is not free"),
        ({"loss": torch.ones(()), "eval_x": 1.0}, "'eval_x' is not free"),
        ({"loss": torch.ones(()), "logits": torch.ones(2, 3)}, r"logits must be a scalar .* shape \[2, 3\]"),
    ],
)
def test_a_mapping_that_cannot_be_logged_is_refused(returned, message):
    with pytest.raises(UserError, match=message):
        UsersLoss(torch.nn.Identity(), lambda *_: returned).loss(None, 2)


@pytest.mark.parametrize("returned", [torch.ones(3), torch.ones(()), {"a": torch.ones(2)}, ()])
def test_what_is_no_row_for_each_sample_is_refused(returned):
    with pytest.raises(UserError, match="a row for each sample"):
        as_rows(returned, 2, "model.predict")
