"""Checkpoints that earlier releases wrote still resume. Never make these fixtures again.

Each was written on two ranks, after step 3. Its `-final` file is where that release took it by step 6.
"""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support.oracle import largest_gap

FIXTURES = Path(__file__).parents[1] / "fixtures"
RECIPES = FIXTURES / "format-1"


@pytest.fixture
def resume_old(train_here, tmp_path):
    def resume(name, version=1):
        folder = FIXTURES / f"format-{version}"
        shutil.copytree(folder / name, tmp_path / "run")
        run = train_here({"extends": str(RECIPES / f"{name}.yaml")})
        assert "Resuming after step 3" in run.log
        (final,) = (run.folder / "final").glob("*.safetensors")
        return run, largest_gap(load_file(final), load_file(folder / f"{name}-final.safetensors"))

    return resume


@pytest.mark.parametrize("name", ["adamw", "shampoo", "soap", "muon", "demo", "stream"])
def test_a_format_1_checkpoint_still_resumes(resume_old, name):
    assert resume_old(name)[1] < 1e-5


@pytest.mark.parametrize("name", ["adamw", "muon", "stream"])
def test_a_format_2_checkpoint_still_resumes(resume_old, name):
    assert resume_old(name, version=2)[1] < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_lora_with_all_its_weights_still_resumes(resume_old, version):
    pytest.importorskip("peft")
    assert resume_old("lora", version)[1] < 1e-5


def test_a_format_1_checkpoint_in_fp16_keeps_the_loss_scale_that_it_came_down_to(resume_old):
    run, gap = resume_old("fp16")
    assert run.column("loss_scale") == [131072] * 3
    assert gap < 1e-5
