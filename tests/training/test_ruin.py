"""A run that ends ruined fails, and a sound one with a noisy loss does not."""

import random

import pytest

from shardtrain.errors import RunError
from tests.support.ranks import recipe, train_all
from tests.training.test_lost_work import FAULTS, steps_saved

GPT = {
    "model": {"name": "gpt", "args": {"dim": 32, "layers": 1, "heads": 2}},
    "data": {"format": "text", "train": FAULTS, "seq_len": 16},
    "batch": {"train_batch_size": 8, "micro_batch_size": 4},
    "train": {"steps": 20},
}
SURGE = "def rate(step, steps):\n    return 1 if step <= 10 else 1e4\n"


@pytest.mark.parametrize(("lr", "steps"), [(3, 20), (3, 4), (3e4, 8), (3e4, 1)])
def test_a_ruinous_rate_fails_also_when_the_command_is_given_again(train_here, tmp_path, lr, steps):
    may_overflow = (lr, steps) == (3e4, 8)  # that is up to the CPU
    cause = "(ended ruined|not finite)" if may_overflow else "ended ruined"
    for _ in range(2):
        with pytest.raises(RunError, match=rf"(?s){cause}.*No checkpoint is known to be good"):
            train_here(
                recipe(
                    GPT,
                    optimizer={"lr": lr, "weight_decay": 0},
                    train={"steps": steps, "checkpoint_every": 5},
                )
            )
    assert not (tmp_path / "run" / "final").exists()


@pytest.mark.slow
def test_the_last_good_checkpoint_is_kept_and_named_across_a_resume_on_other_ranks(train_here, tmp_path):
    (code := tmp_path / "surge.py").write_text(SURGE)
    train = {"steps": 30, "checkpoint_every": 5, "keep_checkpoints": 1}
    content = recipe(GPT, optimizer={"lr": 1e-3}, schedule={"factory": f"{code}:rate"}, train=train)
    train_here(content, stop_after=22)
    run = train_all(tmp_path, 2, {"run": recipe(content, backend={"name": "fsdp"})})["run"]
    assert "ended ruined" in run.error and run.error.endswith("step-00000010.")
    assert steps_saved(run.folder) == [10, 25, 30]


def test_a_trained_model_that_is_wrecked_fails_although_it_beats_a_guess(train_here, tmp_path):
    (text := tmp_path / "song.txt").write_text("the quick brown fox jumps over the lazy dog. " * 200)
    content = recipe(GPT, data={"train": str(text)}, optimizer={"lr": 1e-2}, train={"steps": 60})
    first = train_here(content, "first")
    with pytest.raises(RunError, match="ended ruined"):
        train_here(
            recipe(
                content, model={"init_from": str(first.folder)}, optimizer={"lr": 0.2}, train={"steps": 24}
            )
        )


@pytest.mark.parametrize("lr", [1e-7, 1e-2])
def test_a_run_that_learns_nothing_from_noise_is_sound(train_here, tmp_path, lr):
    (text := tmp_path / "noise.txt").write_text("".join(random.Random(0).choices("abcdefgh ", k=2000)))
    data, batch = {"train": str(text), "seq_len": 2}, {"train_batch_size": 1, "micro_batch_size": 1}
    assert "Done" in train_here(recipe(GPT, data=data, batch=batch, optimizer={"lr": lr})).log


def test_a_run_that_ends_on_far_harder_data_is_sound(train_here, tmp_path):
    (text := tmp_path / "easy.txt").write_text("a" * 16 * 8 * 12)
    easy = recipe(GPT, data={"train": str(text), "shuffle": False}, optimizer={"lr": 1e-2})
    first = train_here(easy, "first")
    text.write_text(text.read_text() + "".join(map(chr, random.Random(0).choices(range(33, 127), k=4000))))
    run = train_here(recipe(easy, model={"init_from": str(first.folder)}, train={"steps": 24}))
    assert "Done" in run.log and min(run.column("loss")[-10:]) > 5 * run.column("loss")[0]
