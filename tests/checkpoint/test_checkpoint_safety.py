"""Checkpoints are whole or refused, and nothing that a user has is lost."""

import errno
import json
from pathlib import Path

import pytest
import torch
import yaml
from filelock import FileLock
from safetensors.torch import load_file

from shardtrain.checkpoint.export import all_ranks
from shardtrain.checkpoint.folder import locate_checkpoint
from shardtrain.checkpoint.format import STATE, VERSION
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.snapshot import Snapshot
from shardtrain.cli import main
from shardtrain.config.schema.recipe import Recipe
from shardtrain.errors import RunError, UserError
from shardtrain.training import inputs
from shardtrain.training.resuming import output_dir
from shardtrain.training.resuming.identity import changes, run_identity, with_defaults
from shardtrain.update import routes
from tests.support.oracle import largest_gap
from tests.support.ranks import TASKS, recipe

EVERY_TWO = recipe(batch={"micro_batch_size": 12}, train={"steps": 6, "checkpoint_every": 2})
RANK_FILE = "rank-00000.safetensors"


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def checkpoints(run):
    return sorted(path.name for path in (run.folder / "checkpoints").iterdir())


@pytest.mark.parametrize("name", [RANK_FILE, "manifest.json", "index.json"])
@pytest.mark.parametrize("damage", [flip_a_byte, truncate, Path.unlink])
def test_damage_is_refused_when_named_and_skipped_when_not(train_here, damage, name):
    unbroken = train_here(EVERY_TWO, "unbroken")
    newest = train_here(EVERY_TWO, stop_after=4).folder / "checkpoints" / "step-00000004"
    damage(newest / name)
    with pytest.raises(UserError, match=f"damaged: .*{name}"):
        train_here(EVERY_TWO, resume=str(newest))
    resumed = train_here(EVERY_TWO)
    assert f"step-00000004/{name}" in resumed.log
    assert "Resuming after step 2" in resumed.log
    assert resumed.column("step") == [1, 2, 3, 4, 5, 6]
    assert largest_gap(resumed.weights, unbroken.weights) == 0


def test_a_newer_format_is_refused_and_not_skipped(train_here):
    manifest = train_here(EVERY_TWO, stop_after=2).folder / "checkpoints" / "step-00000002" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": VERSION + 1}))
    with pytest.raises(UserError, match=f"says format {VERSION + 1}"):
        train_here(EVERY_TWO)


def test_a_full_disk_is_a_clear_error_and_prunes_nothing(train_here, monkeypatch):
    content = recipe(EVERY_TWO, train={"keep_checkpoints": 1})
    run = train_here(content, stop_after=2)

    def write_half(snapshot, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"step 4 .* No space left"):
        patch.setattr(Snapshot, "write", write_half)
        train_here(content)
    assert checkpoints(run) == ["step-00000002"]
    assert "Resuming after step 2" in train_here(content).log
    assert checkpoints(run) == ["step-00000006"]


def test_a_background_save_holds_its_own_step_and_not_a_later_one(train_here):
    saved = train_here(EVERY_TWO).folder / "checkpoints" / "step-00000002" / RANK_FILE
    stopped = train_here(recipe(EVERY_TWO, train={"checkpoint_every": None}), "stopped", stop_after=2)
    assert (
        largest_gap(load_file(saved), load_file(stopped.folder / "checkpoints" / "step-00000002" / RANK_FILE))
        == 0
    )


def test_resume_never_keeps_the_earlier_run(train_here):
    first = train_here(EVERY_TWO).weights
    second = train_here(recipe(EVERY_TWO, seed=1), resume="never")
    assert largest_gap(load_file(second.folder / "earlier-1/final/model.safetensors"), first) == 0
    assert len(list((second.folder / "earlier-1/checkpoints").iterdir())) == 3
    assert largest_gap(second.weights, first) > 0


def test_going_back_to_an_earlier_checkpoint_keeps_the_later_ones(train_here):
    folder = train_here(EVERY_TWO).folder
    run = train_here(EVERY_TWO, resume=str(folder / "checkpoints/step-00000002"), stop_after=3)
    assert checkpoints(run) == ["step-00000002", "step-00000003"]
    assert (folder / "earlier-1/checkpoints/step-00000006/manifest.json").exists()


def test_two_runs_cannot_share_a_folder(train_here, tmp_path, monkeypatch):
    monkeypatch.setattr(output_dir, "LOCK_PATIENCE_S", 0)
    with FileLock(tmp_path / "run" / ".lock"), pytest.raises(UserError, match="another run is using"):
        train_here(EVERY_TWO)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"batch": {"train_batch_size": 24}}, "batch.train_batch_size: 12 -> 24"),
        ({"data": {"args": {"size": 30}}}, "data"),
        ({"model": {"args": {"dropout": 0.5}}}, "model.args"),
        ({"optimizer": EVERY_TWO["optimizer"] | {"lr": 0.5}}, "optimizer.lr: 0.01 -> 0.5"),
        ({"optimizer": {"name": "soap"}}, "optimizer.name: adamw -> soap"),
        ({"optimizer": {"factory": "torch.optim:Adafactor"}}, "optimizer.name"),
        ({"seed": 1}, "seed"),
    ],
)
def test_a_change_is_named_and_refused_unless_asked_for(train_here, change, named):
    train_here(EVERY_TWO, stop_after=2)
    with pytest.raises(UserError, match=named):
        train_here(recipe(EVERY_TWO, **change))
    assert train_here(recipe(EVERY_TWO, **change), allow_changes=True).column("step") == [1, 2, 3, 4, 5, 6]


def test_another_architecture_is_always_refused(train_here):
    train_here(EVERY_TWO, stop_after=2)
    with pytest.raises(UserError, match=r"batch_norm\.weight: absent"):
        train_here(recipe(EVERY_TWO, model={"args": {"batch_norm": True}}), allow_changes=True)


def test_more_steps_extend_a_finished_run_and_the_same_steps_change_nothing(train_here):
    metrics = train_here(recipe(EVERY_TWO, train={"steps": 3})).folder / "metrics.jsonl"
    before = metrics.read_text()
    train_here(recipe(EVERY_TWO, train={"steps": 3}))
    assert metrics.read_text() == before
    assert largest_gap(train_here(EVERY_TWO).weights, train_here(EVERY_TWO, "unbroken").weights) == 0


def test_the_saved_recipe_runs_again_to_the_same_weights(train_here, tmp_path):
    run = train_here(recipe(EVERY_TWO, optimizer={"factory": "torch.optim:AdamW"}))
    saved = yaml.safe_load((run.folder / "recipe.yaml").read_text()) | {"output_dir": str(tmp_path / "again")}
    assert largest_gap(train_here(saved, "again").weights, run.weights) == 0


def test_state_that_only_pickle_could_hold_still_gives_weights_but_no_silent_resume(train_here):
    content = recipe(optimizer={"factory": f"{TASKS}:HoldsAnObject"})
    assert "without the optimizer" in train_here(content).log
    with pytest.raises(UserError, match="optimizer was not saved"):
        train_here(recipe(content, train={"steps": 9}))
    with pytest.raises(UserError, match="cannot be resumed"):
        train_here(recipe(content, train={"checkpoint_every": 1}), "periodic")


def test_export_splits_files_and_casts(train_here, tmp_path):
    run = train_here(recipe(EVERY_TWO, model={"args": {"batch_norm": True}}))
    with pytest.raises(SystemExit, match="0"):
        main(
            ["export", str(run.folder), str(out := tmp_path / "out"), "--dtype=BF16", "--max-file-size=600B"]
        )
    files = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(files.values())) > 2
    assert files.keys() == run.weights.keys()
    for name, weight in run.weights.items():
        assert torch.equal(
            load_file(out / files[name])[name], weight.bfloat16() if weight.is_floating_point() else weight
        )


@pytest.mark.slow
def test_what_is_trained_beside_an_adapter_is_exported_with_it(train_here, monkeypatch):
    peft, transformers = map(pytest.importorskip, ("peft", "transformers"))
    fixtures, build = Path(__file__).parents[1] / "fixtures" / "format-1", inputs.build_blueprint

    def with_a_trained_head(*arguments):
        blueprint = build(*arguments)
        blueprint.module.lm_head.requires_grad_(True)
        return blueprint

    monkeypatch.setattr(inputs, "build_blueprint", with_a_trained_head)
    folder = train_here({"extends": str(fixtures / "lora.yaml")}).folder
    model = transformers.AutoModelForCausalLM.from_pretrained(fixtures / "llama")
    trained = Checkpoint(locate_checkpoint(folder)).read_weight(
        "model.embed_tokens.weight"
    )  # tied to the head
    assert not torch.equal(model.lm_head.weight, trained)
    assert torch.equal(peft.PeftModel.from_pretrained(model, folder / "final").lm_head.weight, trained)


def test_a_key_that_an_older_release_did_not_know_is_compared_with_its_default():
    def identity(**sections):
        parsed = Recipe.model_validate(recipe(EVERY_TWO, output_dir="run", **sections))
        return parsed, run_identity(parsed, 12, "")

    _, old = identity(model={"lora": {"r": 2}})
    del old["schedule.warmup_steps"], old["optimizer.amsgrad"], old["seed"], old["model.lora"]["dropout"]
    same, new = identity(model={"lora": {"r": 2}})
    assert not changes(with_defaults(old, same), new)
    other, new = identity(
        model={"lora": {"r": 2, "dropout": 0.5}},
        schedule={"warmup_steps": 3},
        optimizer=EVERY_TWO["optimizer"] | {"amsgrad": True},
        seed=1,
    )
    found = changes(with_defaults(old, other), new)
    assert found.keys() == {"model.lora", "schedule.warmup_steps", "optimizer.amsgrad", "seed"}
    assert found["schedule.warmup_steps"] == "0 -> 3"


@pytest.mark.parametrize(
    "optimizer",
    [
        {"name": "muon"},
        {"name": "shampoo", "max_preconditioner_dim": 2, "start_preconditioning_step": 1, "eps": 1e-4},
        {"name": "soap", "max_preconditioner_dim": 2, "precondition_frequency": 2, "eps": 1e-3},
    ],
    ids=lambda optimizer: optimizer["name"],
)
def test_state_follows_a_tensor_whose_cuts_have_moved(train_here, monkeypatch, optimizer):
    """They move when a layer of a large model is frozen."""
    content = recipe(EVERY_TWO, optimizer=optimizer)
    unbroken, cuts = train_here(content, "unbroken"), []
    for smallest_piece, step in ((14, 2), (28, 3), (21, 4), (10**4, None)):
        monkeypatch.setattr(routes, "SMALLEST_CHUNK", smallest_piece)
        resumed = train_here(content, stop_after=step)
        saved = Checkpoint(locate_checkpoint(resumed.folder))
        cuts.append(len(saved.stored_ranges("tokens.weight", 0, 77, STATE)))
    assert cuts[0] > cuts[1] > cuts[-1] == 1
    assert largest_gap(resumed.weights, unbroken.weights) < 1e-5


@pytest.fixture
def small_stripes(monkeypatch):
    monkeypatch.setattr(all_ranks, "STRIPE_BYTES", 1024)


def test_every_turn_that_the_time_limit_ends_gets_further_also_in_final(train_here, small_stripes):
    unbroken = train_here(content := recipe(EVERY_TWO, train={"steps": 2}), "unbroken")
    turns = [train_here(recipe(content, train={"time_limit_s": 0.001})) for _ in range(3)]
    assert "Stopped after step 1" in turns[0].log
    assert "Stopped while writing" in turns[1].log
    assert largest_gap(turns[-1].weights, unbroken.weights) == 0
    assert [path.name for path in (turns[-1].folder / "final").iterdir()] == ["model.safetensors"]


def test_half_of_an_older_final_is_not_continued(train_here, small_stripes):
    stopped = train_here(recipe(EVERY_TWO, train={"steps": 1, "time_limit_s": 0.001}))
    assert "Stopped while writing" in stopped.log
    assert not list(stopped.folder.glob("*final"))
    assert largest_gap(train_here(EVERY_TWO).weights, train_here(EVERY_TWO, "unbroken").weights) == 0


def test_where_a_file_system_loses_a_ranks_writes_one_rank_writes_final(train_here, monkeypatch):
    unbroken, write_rounds = train_here(EVERY_TWO, "unbroken"), all_ranks.SharedExport._write_rounds

    def write_and_lose(export, wants_stop):
        sample = write_rounds(export, wants_stop)
        export._export.begin(export._target)
        return sample

    monkeypatch.setattr(all_ranks.SharedExport, "_write_rounds", write_and_lose)
    run = train_here(EVERY_TWO)
    assert "one rank writes it" in run.log
    assert largest_gap(run.weights, unbroken.weights) == 0


def test_a_requeued_job_goes_on_although_its_command_says_resume_never(train_here, monkeypatch):
    content = recipe(EVERY_TWO, train={"time_limit_s": 0.001})
    for number, turn, steps in (("7", "0", [1]), ("7", "1", [1, 2]), ("8", "1", [1])):
        monkeypatch.setenv("SLURM_JOB_ID", number)
        monkeypatch.setenv("SLURM_RESTART_COUNT", turn)
        assert train_here(content, resume="never").column("step") == steps
