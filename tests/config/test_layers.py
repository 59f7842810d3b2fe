"""`extends`, overrides and paths."""

import glob
from pathlib import Path

import pytest

from shardtrain.config.loading import draft_recipe, dump_recipe
from tests.config.support import RECIPE, errors_of, load_recipe


def test_later_layers_win_key_by_key(write):
    write(RECIPE + "optimizer: {learning_rate: 1, eps: 0.1, betas: [0.1, 0.2]}\nseed: 4\n", "base.yaml")
    path = write("extends: base.yaml\noptimizer: {lr: 2, eps: 0.2}\ntrain:\n", "small.yaml")
    recipe = load_recipe(path, ["optimizer.eps=0.3", "optimizer.betas.1=0.9", "seed=null"])
    assert (recipe.optimizer.lr, recipe.optimizer.eps, recipe.optimizer.betas) == (2, 0.3, (0.1, 0.9))
    assert (recipe.seed, recipe.train.steps, recipe.output_dir) == (0, 10, "runs/small")


def test_an_error_names_the_layer_that_wrote_it(write):
    write(RECIPE + "seed: x\n", "base.yaml")
    errors = errors_of(load_recipe, write("extends: base.yaml\nsed: 1\n"), ["train.steps=x", "oops"])
    assert {key: str(problem.origin) for key, problem in errors.items()} == {
        "seed": "base.yaml:5",
        "sed": "recipe.yaml:2",
        "train.steps": "command line",
        "": "command line",
    }


def test_a_broken_chain_is_refused(write):
    write("extends: recipe.yaml\n", "base.yaml")
    assert "cycle" in errors_of(load_recipe, write("extends: base.yaml\n"))["extends"].message
    assert "no file" in errors_of(load_recipe, write("extends: gone.yaml\n"))["extends"].message
    for link in range(20):
        write(f"extends: {link + 1}.yaml\n", f"{link}.yaml")
    assert "16 files" in errors_of(load_recipe, Path("0.yaml"))["extends"].message


@pytest.mark.parametrize(
    ("inherited", "override", "dropped"),
    [
        ("backend: {name: deepspeed, stage: 2}", "backend.name=fsdp", "backend.stage"),
        ("backend: {precision: fp16, loss_scale: 8}", "backend.precision=BF16", "backend.loss_scale"),
        ("optimizer: {lr: 1, betas: [0, 0]}", "optimizer.name=sgd", "optimizer.betas"),
        ("optimizer: {name: adamw, eps: 1}", "optimizer.factory=a:B", "optimizer.name and optimizer.eps"),
        ("optimizer: {factory: a:B, rho: 1}", "optimizer.name=sgd", "optimizer.factory and optimizer.rho"),
        ("optimizer: {groups: [{match: a, eps: 1}]}", "optimizer.name=sgd", "optimizer.groups.0.eps"),
        ("schedule: {name: wsd, decay_steps: 2}", "schedule.name=cosine", "schedule.decay_steps"),
        (
            "backend: {name: deepspeed, stage: 3, "
            "deepspeed: {zero_optimization: {stage3_max_reuse_distance: 0}}}",
            "backend.stage=2",
            "backend.deepspeed.zero_optimization.stage3_max_reuse_distance",
        ),
        ("", "train.epochs=1", "train.steps"),
        ("model: {args: {dim: 8}}", "model.hf=org/name", "model.name and model.args"),
        ("", "data.factory=a:b", "data.format and data.train"),
    ],
)
def test_switching_kind_drops_what_belonged_to_the_old_one(write, inherited, override, dropped):
    write(RECIPE, "base.yaml")
    draft = draft_recipe(write(f"extends: base.yaml\n{inherited}"), [override])
    draft.finish()
    assert [(problem.key, problem.message) for problem in draft.problems] == [
        (override.partition("=")[0], f"drops the inherited {dropped}.")
    ]


def test_a_switch_keeps_shared_options_and_hides_no_typo(write):
    path = write(RECIPE + "optimizer: {lr: 0.5, betas: [0.1, 0.2]}")
    assert load_recipe(path, ["optimizer.name=soap"]).optimizer.betas == (0.1, 0.2)
    assert set(errors_of(load_recipe, path, ["optimizer.name=sgd", "optimizer.betas=[0, 0]"])) == {
        "optimizer.betas"
    }
    assert set(errors_of(load_recipe, write(RECIPE + "optimizer: {lrr: 1}"), ["optimizer.name=sgd"])) == {
        "optimizer.lrr"
    }


def test_a_factorys_args_are_passed_as_they_are(write):
    write("", "data.txt")
    path = write(
        "model: {factory: a:b, args: {path: data.txt, bias: null, n: 1}}\n" + RECIPE.partition("\n")[2]
    )
    assert load_recipe(path, ["model.args.n=null"]).model.args == {"path": "data.txt", "bias": None}


def test_each_path_is_relative_to_the_layer_that_wrote_it(write, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("base [v1]/task.py", "base [v1]/a.txt", "mine/tok/x", "held.txt"):
        write("", name)
    base = "model: {factory: task.py:build}\ndata: {format: text, train: '*.txt', cache_dir: ~/cache}\n"
    write(base + "train: {steps: 1}\noutput_dir: out\n", "base [v1]/base.yaml")
    path = write("extends: ../base [v1]/base.yaml\ndata: {tokenizer: tok}\n", "mine/recipe.yaml")
    recipe = load_recipe(path, ["data.eval=[held.txt]"])

    assert recipe.model.factory == f"{tmp_path}/base [v1]/task.py:build"
    assert glob.glob(recipe.data.train) == [f"{tmp_path}/base [v1]/a.txt"]  # noqa: PTH207
    assert (recipe.data.tokenizer, recipe.data.eval) == (f"{tmp_path}/mine/tok", [f"{tmp_path}/held.txt"])
    assert (recipe.data.cache_dir, recipe.output_dir) == (f"{tmp_path}/home/cache", "out")
    assert load_recipe(write(dump_recipe(recipe), "far/away/saved.yaml")) == recipe


@pytest.mark.parametrize("name", ["hf:org/name:train", "org/name", "builtin:python-stdlib"])
def test_ids_are_not_paths(recipe, name):
    assert load_recipe(recipe, [f"data.train={name}"]).data.train == name


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("data.train=corpos.txt", "Did you mean corpus.txt?"),
        ("data.train=org/name.jsonl", "no file"),
        ("data.eval=held/*.txt", "no file matches"),
        ("data.train=builtin:wiki", "builtin:python-stdlib"),
        ("model.loss=task.py:loss", "no file"),
        ("model.hf=./model", "no folder"),
    ],
)
def test_a_path_that_leads_nowhere_is_an_error(recipe, write, override, words):
    write("", "corpus.txt")
    assert words in errors_of(load_recipe, recipe, [override])[override.partition("=")[0]].message
