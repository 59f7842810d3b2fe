"""The recipes that we ship: all are valid, and those for real data reach what they should."""

import pytest

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import Ranks
from tests.support.ranks import ROOT, SHARED_DATA, Run, shardtrain
from tests.support.warm_python import warm_python

RECIPES = ROOT / "recipes"
FOR_NODES = ("demo-1b", "dense-70b-512", "long-context", "moe-30b")


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_is_valid_on_one_node_or_several(path, tmp_path):
    overrides = [f"data.train={tmp_path}"] if path.stem == "images" else []
    ranks = Ranks(32, "a test", per_node=8) if path.stem in FOR_NODES else Ranks(2, "a test")
    assert plan_recipe(path, overrides, ranks).warnings == []


def train_on(name, key, data, folder, *overrides):
    if not (SHARED_DATA / data).exists():
        pytest.skip(f"needs {data}, which is not part of this repository")
    arguments = (f"output_dir={folder}", f"{key}={SHARED_DATA / data}", *overrides)
    with warm_python() as warm:
        status, output = shardtrain(
            "run", RECIPES / f"{name}.yaml", *arguments, "--nproc=2", env=warm, timeout=400
        )
    assert status == 0, output
    return Run(folder)


@pytest.mark.slow
def test_shampoo_under_zero2_in_bf16_reads_digits(tmp_path):
    run = train_on("digits", "data.args.path", "digits.npz", tmp_path)
    assert run.weights["stages.0.0.weight"].shape == (64, 3, 3, 3)
    assert run.column("eval_accuracy")[-1] > 0.95


@pytest.mark.slow
def test_the_detectors_held_out_loss_falls(tmp_path):
    run = train_on("detector", "data.args.root", "bccd", tmp_path, "train.steps=20", "train.eval_every=1")
    assert run.column("eval_loss")[-1] < 0.8 * run.column("eval_loss")[0]
