"""A run moves its earlier results aside, and others may depend on them."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from shardtrain.cli.export import export
from shardtrain.errors import UserError
from tests.support.oracle import largest_gap
from tests.support.ranks import recipe
from tests.training.test_lost_work import contents

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
FULL = {
    "model": {"hf": str(FIXTURES / "llama")},
    "data": {"format": "tokens", "train": str(FIXTURES / "tokens.npy"), "seq_len": 8},
    "batch": {"train_batch_size": 2, "micro_batch_size": 2},
    "train": {"steps": 2},
}


def test_a_model_in_the_runs_own_results_is_refused_before_anything_moves(train_here):
    before = contents(folder := train_here(FULL).folder)
    with pytest.raises(UserError, match=r"model\.hf: .* own output_dir"):
        train_here(recipe(FULL, model={"hf": str(folder / "final"), "lora": {"r": 2}}), resume="never")
    assert contents(folder) == before
    base = shutil.copytree(folder / "final", folder / "base")
    assert "Done" in train_here(recipe(FULL, model={"hf": str(base)}), resume="never").log


@pytest.mark.parametrize("key", ["hf", "init_from"])
def test_an_adapters_base_is_found_after_its_run_was_extended(train_here, tmp_path, caplog, key):
    base = train_here(FULL, "base").folder
    adapted = train_here(recipe(FULL, model={key: str(base / "final"), "lora": {"r": 2}})).folder
    export(adapted, tmp_path / "before", merge=True)
    train_here(recipe(FULL, train={"steps": 4}), "base")
    export(adapted, tmp_path / "after", merge=True)
    assert f"needs {base}/earlier-1/final as its base" in caplog.text
    assert (
        largest_gap(*(load_file(tmp_path / name / "model.safetensors") for name in ("before", "after"))) == 0
    )
