"""All that steers a run, together with LoRA, DiLoCo and split models, on layouts that change."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks
from shardtrain.inference.scoring import evaluate_saved
from tests.support import split_models
from tests.support.oracle import largest_gap
from tests.support.ranks import BACKENDS, recipe, train_all, write_recipe
from tests.support.steering import STEERING, callback

pytest.importorskip("peft")
pytestmark = pytest.mark.slow

TENSORS = {"name": "fsdp", "tensor_parallel": 2}
LORA = {"model": {"lora": {"r": 2}}}
DILOCO = {"sync": {"name": "diloco", "every": 2}, "backend": {"replicas": 2}}
# What each kind adds to the recipe, and the layouts of its three legs.
KINDS = {
    "whole": ({}, [TENSORS, BACKENDS["zero1"] | {"context_parallel": 2}, TENSORS | {"context_parallel": 2}]),
    "lora-diloco": (LORA | DILOCO, [BACKENDS["zero3"], TENSORS, BACKENDS["zero2"]]),
}
FOLDERS = {"final": "eval_loss", "ema": "eval_ema_loss", "best": "eval_loss"}


@pytest.fixture(scope="module")
def steered(tmp_path_factory):
    split_models.write_files(files := tmp_path_factory.mktemp("files"))
    tokens = {"format": "tokens", "train": str(files / "tokens.npy"), "tokenizer": "bytes"}
    return {
        "model": {"hf": str(files / "llama")},
        "data": tokens | {"seq_len": 6, "eval_fraction": 0.15},
        "batch": {"train_batch_size": 8, "micro_batch_size": 1, "uneven": True}
        | {"ramp": [{"steps": 2, "train_batch_size": 3}]},
        "optimizer": {"name": "sgd", "lr": 0.02, "momentum": 0.5},
        "schedule": {"factory": f"{STEERING}:rate"},
        "train": {"steps": 5, "eval_every": 2, "ema": 0.5, "best": {}, "keep_checkpoints": 1},
        "callbacks": [callback("Smoothed")],
    }


@pytest.fixture(scope="module")
def runs(steered, tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("runs"), {}
    for kind, (sections, layouts) in KINDS.items():
        cases[kind] = content = recipe(steered, **sections)
        for layout, stop_after in zip(layouts, (1, 3, None), strict=True):
            leg = {"output_dir": str(folder / f"{kind}-moved"), "options": {"stop_after": stop_after}}
            cases[f"{kind}-{stop_after or 'moved'}"] = recipe(content, backend=layout) | leg
        cases[f"{kind}-next"] = recipe(
            content,
            model={"init_from": str(folder / kind / "ema")},
            backend=layouts[0],
            optimizer={"name": "sgd", "lr": 0.0},
            train={"steps": 1},
        )
    runs = train_all(folder, 4, cases)
    assert not {name: run.error for name, run in runs.items() if run.error}
    return runs


def weights_in(folder):
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_that_moves_between_layouts_ends_as_an_unbroken_one(runs, kind):
    moved, unbroken = runs[f"{kind}-moved"], runs[kind]
    assert "Resuming after step 3" in moved.log
    for name in FOLDERS:
        assert largest_gap(weights_in(moved.folder / name), weights_in(unbroken.folder / name)) < 1e-5, name
    assert largest_gap(weights_in(moved.folder / "ema"), weights_in(moved.folder / "final")) > 1e-4
    for key in ("loss", "lr", "samples", "eval_loss", "eval_ema_loss", "eval_count"):
        assert moved.column(key) == pytest.approx(unbroken.column(key), rel=1e-5), key


@pytest.mark.parametrize("kind", KINDS)
def test_the_next_stage_starts_from_the_average(runs, kind):
    assert runs[f"{kind}-next"].column("eval_loss") == pytest.approx(runs[kind].column("eval_ema_loss")[-1:])


@pytest.mark.parametrize("kind", KINDS)
def test_each_folder_scores_on_one_rank_as_it_did_in_the_run(runs, steered, world, tmp_path, kind):
    run = runs[f"{kind}-moved"]
    file = write_recipe(tmp_path, recipe(steered, model=KINDS[kind][0].get("model", {})))
    lines = [json.loads(line) for line in Path(run.folder, "metrics.jsonl").read_text().splitlines()]
    for name, key in FOLDERS.items():
        scored = evaluate_saved(plan_recipe(file, [], detect_ranks(1)), world, run.folder / name)
        (logged,) = (line[key] for line in lines if key in line and line["step"] == scored["step"])
        assert scored["eval_loss"] == pytest.approx(logged, rel=1e-5), name
