"""`model.init_from`: a run starts from the very weights that it names, or says why it cannot."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardtrain.errors import UserError
from tests.support import tasks
from tests.support.oracle import assert_matches, largest_gap, plain_loop
from tests.support.ranks import AWKWARD, BACKENDS, TASKS, recipe, train_all

STILL = {"name": "sgd", "lr": 0.0}
GPT = {
    "model": {"name": "gpt", "args": {"dim": 8, "layers": 2, "heads": 2}},
    "data": {"format": "text", "train": TASKS, "seq_len": 8},
    "batch": {"train_batch_size": 4},
    "optimizer": {"lr": 0.01},
    "train": {"steps": 2, "checkpoint_every": 1},
}


def starting_from(source, base=GPT, **model):
    return recipe(base, model={"init_from": str(source)} | model, optimizer=STILL, train={"steps": 1})


def plain_loop_from(weights, content, monkeypatch):
    build = tasks.Awkward

    def loaded():
        (model := build()).load_state_dict(weights)
        return model

    monkeypatch.setattr(tasks, "Loaded", loaded, raising=False)
    return plain_loop(recipe(content, model={"factory": f"{TASKS}:Loaded"}))


@pytest.mark.slow
def test_a_second_stage_matches_a_plain_loop_that_loads_the_first_one(tmp_path, monkeypatch):
    first = tmp_path / "first"
    sources = {"ddp": first, "fsdp": first / "checkpoints" / "step-00000004", "zero3": first / "final"}
    stages = {
        name: recipe(model={"init_from": str(source)}, backend=BACKENDS[name])
        for name, source in sources.items()
    }
    runs = train_all(tmp_path, 3, {"first": recipe(backend=BACKENDS["fsdp"])} | stages)
    expected = plain_loop_from(runs["first"].weights, AWKWARD, monkeypatch)
    for name in stages:
        assert_matches(runs[name], expected)


def test_an_unfinished_run_is_refused_and_its_checkpoint_is_not(train_here):
    whole, part = train_here(GPT, "whole"), train_here(GPT, "part", stop_after=1)
    with pytest.raises(UserError, match=r"has not finished.*step-00000001"):
        train_here(starting_from(part.folder), "a")
    from_part = train_here(starting_from(part.folder / "checkpoints" / "step-00000001"), "a")
    from_step = train_here(starting_from(whole.folder / "checkpoints" / "step-00000001"), "b")
    assert (
        largest_gap(from_part.weights, from_step.weights) == 0 < largest_gap(from_step.weights, whole.weights)
    )


@pytest.mark.parametrize(
    ("args", "named"),
    [
        ({"layers": 3}, "missing: blocks.2.attention_norm.weight"),
        ({"layers": 1}, "extra: blocks.1.attention_norm.weight"),
        ({"context": 9}, r"positions.weight is \[8, 8\] there, and \[9, 8\]"),
        ({"tie_embeddings": True}, "head.weight differs from tokens.weight"),
        ({"heads": 4}, "2 attention heads, and the model 4"),
    ],
)
def test_weights_that_do_not_fit_are_named(train_here, args, named):
    first = train_here(GPT, "first")
    with pytest.raises(UserError, match=named):
        train_here(starting_from(first.folder, args=GPT["model"]["args"] | args))


def test_what_is_excepted_starts_as_it_would_have(train_here):
    first, deeper = train_here(GPT, "first"), GPT["model"]["args"] | {"layers": 3}
    new = train_here(recipe(GPT, model={"args": deeper}, optimizer=STILL), "new").weights
    run = train_here(starting_from(first.folder, args=deeper, init_except=["blocks.2", "head.*"]))
    assert largest_gap(run.weights, new | first.weights | {"head.weight": new["head.weight"]}) == 0
    with pytest.raises(UserError, match=r"'haed' in model\.init_except matches no tensor"):
        train_here(starting_from(first.folder, init_except=["haed"]), "typo")


def test_buffers_and_half_precision_weights_of_a_foreign_file_are_taken(train_here, tmp_path):
    def model_file(weights):
        (folder := tmp_path / "foreign").mkdir(exist_ok=True)
        save_file(weights, folder / "model.safetensors")
        return folder

    content = recipe(
        model={"factory": f"{__file__}:WithBuffer", "loss": f"{TASKS}:squared_error"},
        data={"factory": f"{TASKS}:gaussian"},
    )
    weights = {name: torch.randn_like(x).bfloat16() for name, x in WithBuffer().state_dict().items()}
    assert largest_gap(train_here(starting_from(model_file(weights), content)).weights, weights) == 0
    del weights["shift"]
    with pytest.raises(UserError, match="missing: shift"):
        train_here(starting_from(model_file(weights), content), "other")


class WithBuffer(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("shift", torch.zeros(8))


def test_a_stage_resumes_after_its_source_is_gone(train_here):
    first = train_here(GPT, "first")
    second = recipe(GPT, model={"init_from": str(first.folder)})
    whole = train_here(second, "whole")
    train_here(second, stop_after=1)
    shutil.rmtree(first.folder)
    assert largest_gap(train_here(second).weights, whole.weights) == 0
    with pytest.raises(UserError, match=r"model.init_from: .*first does not exist"):
        train_here(second, "anew")


def test_a_finished_stage_is_refused_once_its_source_was_trained_again(train_here):
    second = recipe(GPT, model={"init_from": str(train_here(GPT, "first").folder)})
    train_here(second)
    assert "Done" in train_here(second).log
    train_here(recipe(GPT, optimizer={"lr": 0.02}), "first", resume="never")
    with pytest.raises(UserError, match=r"the weights in model\.init_from: is not the same"):
        train_here(second)


def test_a_stage_may_not_move_its_own_source_aside(train_here):
    first = train_here(GPT)
    with pytest.raises(UserError, match="own output_dir"):
        train_here(starting_from(first.folder / "final"), resume="never")
    assert load_file(first.folder / "final" / "model.safetensors")


def test_a_damaged_checkpoint_is_no_start(train_here):
    checkpoint = train_here(GPT, "first").folder / "checkpoints" / "step-00000001"
    content = bytearray((file := checkpoint / "rank-00000.safetensors").read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)
    with pytest.raises(UserError, match="does not match its checksum"):
        train_here(starting_from(checkpoint))
