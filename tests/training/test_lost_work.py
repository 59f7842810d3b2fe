"""Nothing good is lost, and a run that went wrong does not say that it is done."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from shardtrain.cli.report import report
from shardtrain.data.sources import Data
from shardtrain.errors import RunError, UserError
from tests.support import faults
from tests.support.oracle import largest_gap, train
from tests.support.ranks import Run, recipe, shardtrain, write_recipe

FAULTS = faults.__file__
BASE = {
    "model": {"factory": f"{FAULTS}:Model", "loss": f"{FAULTS}:loss"},
    "data": {"factory": f"{FAULTS}:samples", "shuffle": False},
    "batch": {"train_batch_size": 8, "micro_batch_size": 8},
    "optimizer": {"name": "sgd", "lr": 0.1},
    "train": {"steps": 4},
}


def steps_saved(folder):
    return sorted(int(path.name[5:]) for path in (folder / "checkpoints").glob("step-*"))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_skipped_step_changes_nothing(train_here):
    content = recipe(BASE, model={"args": {"habit": "batch-norm"}}, data={"args": {"poisoned": [25]}})
    skipping, shorter = train_here(content), train_here(recipe(content, train={"steps": 3}), "shorter")
    assert skipping.column("skipped") == [True]
    assert largest_gap(skipping.weights, shorter.weights) == 0


@pytest.mark.parametrize("steps", [99, 7])
def test_a_run_that_diverges_keeps_its_last_good_checkpoints(train_here, tmp_path, steps):
    train = {"steps": steps, "checkpoint_every": 1, "keep_checkpoints": 2}
    with pytest.raises(RunError, match="not finite") as failure:
        train_here(recipe(BASE, optimizer={"name": "sgd", "lr": 8}, train=train))
    run = Run(tmp_path / "run")
    good = len(run.column("step")) - len(run.column("skipped")) - 1  # its weights gave the last finite step
    assert f"last good checkpoint is {run.folder}/checkpoints/step-{good:08d}" in str(failure.value)
    assert steps_saved(run.folder)[:2] == [good - 1, good]
    assert not (run.folder / "final").exists()


def test_a_skipped_step_leaves_extra_state_as_it_was(train_here):
    model = {"factory": f"{FAULTS}:Counting", "args": {"kind": "tensor"}}
    run = train_here(recipe(BASE, model=model, data={"args": {"poisoned": [9]}}))
    assert run.weights["_extra_state"] == 3


def test_weights_that_no_step_has_tried_do_not_displace_good_ones(train_here, tmp_path):
    train = {"steps": 2, "checkpoint_every": 1, "keep_checkpoints": 1}
    content = recipe(BASE, optimizer={"name": "sgd", "lr": 1e5}, train=train)
    assert steps_saved(train_here(recipe(content, train={"steps": 4}), "paused", stop_after=2).folder) == [
        1,
        2,
    ]
    with pytest.raises(RunError, match="held-out loss is not finite"):
        train_here(content)
    assert steps_saved(tmp_path / "run") == [1, 2]


def test_weights_that_are_not_finite_are_neither_saved_nor_done(train_here, tmp_path):
    with pytest.raises(RunError, match=r"After step 1, layers\.3\.0\.weight is not finite"):
        train_here(recipe(BASE, optimizer={"name": "adamw", "eps": 0}, train={"steps": 1}))
    assert steps_saved(tmp_path / "run") == []


def test_data_with_no_label_is_an_error(train_here):
    content = recipe(BASE, data={"factory": f"{FAULTS}:unlabelled"}) | {"model": {"name": "gpt"}}
    for _ in range(2):  # the second attempt resumes
        with pytest.raises(UserError, match="nothing to learn in the first 4 steps"):
            train_here(content)


def test_a_users_recipe_in_the_output_folder_survives(train_here, tmp_path):
    (tmp_path / "run").mkdir()
    (mine := tmp_path / "run" / "recipe.yaml").write_text("output_dir: run  # mine\n")
    for options in ({"stop_after": 2}, {}, {"resume": "never"}):
        train_here(BASE, **options)
        assert mine.read_text() == "output_dir: run  # mine\n"
        assert "train_batch_size: 8" in mine.with_name("recipe.resolved.yaml").read_text()


def test_our_own_recipe_is_brought_up_to_date(train_here):
    train_here(BASE)
    folder = train_here(recipe(BASE, train={"steps": 5})).folder
    assert [path.name for path in folder.glob("recipe*")] == ["recipe.yaml"]
    assert "steps: 5" in (folder / "recipe.yaml").read_text()


def test_what_a_save_needs_is_checked_before_the_first_step(train_here, tmp_path, monkeypatch):
    (folder := tmp_path / "run").mkdir()
    (folder / "checkpoints").symlink_to(tmp_path / "nowhere")
    with pytest.raises(UserError, match="cannot write checkpoints in"):
        train_here(BASE)
    assert list(folder.iterdir()) == [folder / "checkpoints"]
    with pytest.raises(UserError, match="get_extra_state returns cannot be saved"):
        train_here(
            recipe(BASE, model={"factory": f"{FAULTS}:Counting", "args": {"kind": "object"}}), "object"
        )
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 9, 0))
    with pytest.raises(UserError, match="has 0 B free"):
        train_here(BASE, "full")
    assert not (tmp_path / "object").exists() and not (tmp_path / "full").exists()


def test_a_full_disk_at_the_start_is_one_message(train_here, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / ".recipe.yaml").symlink_to("/dev/full")
    with pytest.raises(RunError, match="No space left"):
        train_here(BASE)


def test_pruning_a_link_leaves_what_it_leads_to(train_here, tmp_path):
    content = recipe(BASE, train={"checkpoint_every": 1})
    old = train_here(content, stop_after=2).folder / "checkpoints" / "step-00000001"
    old.symlink_to(old.rename(tmp_path / "archive"))
    assert steps_saved(train_here(recipe(content, train={"keep_checkpoints": 1})).folder) == [4]
    assert (tmp_path / "archive" / "manifest.json").exists()


def test_a_checkpoint_is_saved_before_an_evaluation_that_fails(train_here, tmp_path, monkeypatch):
    content = recipe(BASE, train={"checkpoint_every": 2, "eval_every": 2})
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="no evaluation"):
        patch.setenv("EVALUATION_FAILS", "1")
        train_here(content)
    assert steps_saved(tmp_path / "run") == [2]
    assert train_here(content).column("eval_loss") == train_here(content, "unbroken").column("eval_loss")


@pytest.mark.slow
def test_a_dataset_that_fails_once_is_restarted(tmp_path, warm):
    content = recipe(BASE, data={"factory": f"{FAULTS}:Flaky", "args": {"marker": str(tmp_path / "failed")}})
    status, output = shardtrain("run", write_recipe(tmp_path, content), "--max-restarts=3", env=warm)
    assert status == 0 and "Input/output error" in output and "Restarting" in output, output


@pytest.mark.parametrize("kind", ["tensor", "dict"])
def test_extra_state_is_resumed_and_exported(train_here, kind):
    content = recipe(BASE, model={"factory": f"{FAULTS}:Counting", "args": {"kind": kind}})
    train_here(content, stop_after=2)
    resumed, unbroken = train_here(content), train_here(content, "unbroken")
    assert largest_gap(resumed.weights, unbroken.weights) == 0
    final, model = resumed.folder / "final", faults.Counting(kind)
    others = torch.load(final / "extra_state.pt") if kind == "dict" else {}
    model.load_state_dict(load_file(final / "model.safetensors") | others)
    assert model.passes == 4


def test_an_evaluation_on_other_data_is_added_and_a_users_line_is_kept(train_here, tmp_path):
    text = {"format": "text", "train": FAULTS, "seq_len": 8}
    content = BASE | {"model": {"name": "gpt", "args": {"dim": 8, "layers": 1, "heads": 1}}}
    for name in ("a", "b"):
        (tmp_path / f"{name}.txt").write_text(name * 40)
    metrics = (
        train_here(content | {"data": text | {"eval": str(tmp_path / "a.txt")}}).folder / "metrics.jsonl"
    )
    metrics.write_text(metrics.read_text() + json.dumps({"note": "mine"}) + "\n")
    for _ in range(2):
        run = train_here(content | {"data": text | {"eval": str(tmp_path / "b.txt")}})
        assert len(set(run.column("eval_loss"))) == len(run.column("eval_loss")) == 2
    assert run.column("note") == ["mine"]


def test_a_refused_resume_of_a_stream_changes_nothing(train_here, monkeypatch):
    content = recipe(BASE, data={"factory": f"{FAULTS}:Stream"}, train={"steps": 8})
    before = contents(folder := train_here(content).folder)
    monkeypatch.setenv("STREAM_MOVED", "1")
    with pytest.raises(UserError, match="not where the checkpoint left it"):
        train_here(recipe(content, train={"steps": 9}))
    assert contents(folder) == before


def test_with_a_new_batch_size_the_data_goes_on_where_it_was(train_here):
    content = recipe(BASE, train={"steps": None, "epochs": 2})
    train_here(content, stop_after=1)
    larger = recipe(content, batch={"train_batch_size": 20, "micro_batch_size": 20})
    train_here(larger, allow_changes=True, stop_after=2)
    run = train_here(larger)
    assert run.column("samples") == [8, 28, 32, 52, 64]

    torch.manual_seed(0)
    model, x = faults.Model(), torch.stack(faults.samples("train"))
    batches = x[:8], x[8:28], x[28:], x[:20], x[20:]
    train(
        model,
        torch.optim.SGD(model.parameters(), lr=0.1),
        batches,
        5,
        lambda batch: faults.loss(model, batch),
    )
    assert largest_gap(run.weights, model.state_dict()) < 1e-6


def test_a_refusal_in_the_first_step_changes_nothing(train_here):
    before = contents(folder := train_here(BASE).folder)
    with pytest.raises(UserError, match=r"model\.loss"):
        train_here(recipe(BASE, model={"loss": "builtins:print"}), resume="never")
    assert contents(folder) == before


def test_a_resume_from_a_link_is_the_same_run(train_here, tmp_path):
    newest = train_here(BASE, stop_after=2).folder / "checkpoints" / "step-00000002"
    newest.symlink_to(newest.rename(tmp_path / "archive"))
    run = train_here(BASE)
    assert run.column("step") == [1, 2, 3, 4] and steps_saved(run.folder) == [2, 4]


def test_other_files_of_the_users_under_our_names_are_moved_and_not_overwritten(train_here, tmp_path):
    (folder := tmp_path / "run").mkdir()
    for name in (names := ("recipe.resolved.yaml", "trackers.json")):
        (folder / name).write_text("mine")
    train_here(BASE)
    assert [(folder / "earlier-1" / name).read_text() for name in names] == ["mine", "mine"]


def test_a_killed_runs_draft_does_not_count_as_a_full_disk(train_here, tmp_path, monkeypatch):
    draft = train_here(BASE, stop_after=2).folder / "checkpoints" / ".writing-00000003"
    draft.mkdir()
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(999, 0, 999 * (not draft.exists()))
    )
    assert train_here(BASE).column("step") == [1, 2, 3, 4]


def test_a_save_that_fails_with_a_librarys_own_error_ends_the_run_at_once(train_here, tmp_path, monkeypatch):
    def save_tokenizer(_, folder):
        if folder.parent.name == ".writing-00000002":
            raise Exception("No space left on device (os error 28)")  # as tokenizers does

    monkeypatch.setattr(Data, "save_tokenizer", save_tokenizer)
    with pytest.raises(RunError, match="Cannot write the checkpoint of step 2"):
        train_here(recipe(BASE, train={"checkpoint_every": 1}, backend={"timeout_s": 3}))
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-00000001"]


def test_a_report_replaces_only_a_report(train_here, tmp_path):
    folder = train_here(BASE).folder
    for _ in range(2):
        report([folder], tmp_path / "report.html")
    with pytest.raises(UserError, match="is not a report"):
        report([folder], folder / "metrics.jsonl")


def test_the_last_step_is_saved_before_its_evaluation(train_here, tmp_path, monkeypatch):
    content = recipe(BASE, train={"eval_every": 4})
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="no evaluation"):
        patch.setenv("EVALUATION_FAILS", "1")
        train_here(content)
    assert steps_saved(tmp_path / "run") == [4]
    assert train_here(content).column("eval_loss") == train_here(content, "unbroken").column("eval_loss")


def test_a_run_that_must_stop_saves_and_leaves_a_due_evaluation_to_the_next(train_here):
    content = recipe(BASE, train={"eval_every": 1})
    assert train_here(recipe(content, train={"time_limit_s": 0.001})).column("eval_loss") == []
    assert len(train_here(content, stop_after=2).column("eval_loss")) == 2
    assert train_here(content).column("eval_loss") == train_here(content, "unbroken").column("eval_loss")
