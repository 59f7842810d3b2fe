"""Checkpoints that earlier releases wrote still resume. Never make these fixtures again.

Each was written on two ranks, after step 3. Its `-final` file is where that release took it by step 6.
"""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support.oracle import largest_gap

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def resume_old(train_here, tmp_path):
    def resume(name, version=1):
        folder = FIXTURES / f"format-{version}"
        shutil.copytree(folder / name, tmp_path / "run")
        (recipe,) = FIXTURES.glob(f"format-*/{name}.yaml")
        run = train_here({"extends": str(recipe)})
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


@pytest.mark.slow
def test_a_format_3_checkpoint_of_lora_finds_its_base_in_another_place(resume_old):
    pytest.importorskip("peft")
    assert resume_old("lora", version=3)[1] < 1e-5


@pytest.mark.parametrize("name", ["users", "users-flat", "users-whole"])
def test_a_format_3_checkpoint_of_a_users_optimizer_still_resumes(resume_old, name):
    assert resume_old(name, version=3)[1] < 1e-5


def test_a_format_3_checkpoint_between_two_syncs_keeps_all_that_steers_it(resume_old):
    run, gap = resume_old("steered", version=3)
    average = load_file(FIXTURES / "format-3" / "steered-ema.safetensors")
    assert max(gap, largest_gap(load_file(run.folder / "ema" / "model.safetensors"), average)) < 1e-5
    assert run.column("counted") == [4, 5, 6]
    assert "starts anew" not in run.log


def test_a_format_1_checkpoint_in_fp16_keeps_the_loss_scale_that_it_came_down_to(resume_old):
    run, gap = resume_old("fp16")
    assert run.column("loss_scale") == [131072] * 3
    assert gap < 1e-5
