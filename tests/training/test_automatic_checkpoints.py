"""Every run saves by the clock, within a bounded amount of disk."""

import shutil

import pytest

from shardtrain.checkpoint.snapshot import Snapshot
from shardtrain.errors import RunError
from shardtrain.training.resuming import save_timer
from tests.support.forked import command_line, on_ranks
from tests.support.oracle import largest_gap
from tests.support.ranks import Run, recipe, write_recipe
from tests.training.test_lost_work import BASE, steps_saved

WATCH = """
import os, signal

class Watch:
    def __init__(self):
        self.calls = 0
    def on_step(self, run):
        run.log(calls=self.calls, on_disk=len(list(run.output_dir.glob("checkpoints/step-*"))))
        if run.step == int(os.environ.get("KILL_AT", 0)):
            os.kill(os.getpid(), signal.SIGKILL)
        if run.step == int(os.environ.get("STOP_AT", 0)):
            os.kill(os.getpid(), signal.SIGTERM)
    def on_checkpoint(self, run):
        self.calls += 1
    def state_dict(self):
        return {"calls": self.calls}
    def load_state_dict(self, state):
        self.calls = state["calls"]
"""
INTERVALS = ("FIRST_INTERVAL_S", "USUAL_INTERVAL_S", "LONGEST_INTERVAL_S")


@pytest.fixture
def hurry(monkeypatch):
    """The clock then calls for a checkpoint after every step."""
    return lambda: [monkeypatch.setattr(save_timer, name, 1e-9) for name in INTERVALS]


@pytest.fixture
def watched(tmp_path):
    (code := tmp_path / "watch.py").write_text(WATCH)
    return recipe(BASE, callbacks=[{"factory": f"{code}:Watch"}], train={"steps": 12})


def in_a_hurry(*arguments):
    vars(save_timer).update(dict.fromkeys(INTERVALS, 1e-9))
    command_line(*arguments)


@pytest.mark.slow
def test_a_killed_run_goes_on_from_near_where_it_was(train_here, watched, tmp_path):
    content = recipe(watched, batch={"micro_batch_size": 4})
    arguments = "run", write_recipe(tmp_path, content), "backend.name=fsdp"
    statuses, output = on_ranks(2, in_a_hurry, *arguments, env={"KILL_AT": 11})
    assert statuses == [-9, -9], output
    assert max(Run(tmp_path / "run").column("on_disk")) <= 3
    run = train_here(content)
    assert "Resuming after step 10" in run.log and steps_saved(run.folder) == [12]
    assert largest_gap(run.weights, train_here(content, "unbroken").weights) < 1e-6


@pytest.mark.parametrize(
    "train",
    [
        {},
        {"checkpoint_every": 3},
        {"checkpoint_every": 3, "keep_checkpoints": 2},
        {"eval_every": 2, "best": {}},
    ],
)
def test_they_change_neither_what_was_asked_for_nor_what_callbacks_hear(train_here, watched, hurry, train):
    content = recipe(watched, train=train)
    calm = train_here(content, "calm")
    hurry()
    run = train_here(content)
    assert max(run.column("on_disk")) > max(calm.column("on_disk"))
    assert steps_saved(run.folder) == steps_saved(calm.folder)
    assert run.column("calls") == calm.column("calls")
    assert not list(run.folder.glob("checkpoints/*/.automatic"))


def test_one_that_a_stop_falls_on_is_kept(train_here, hurry):
    hurry()
    train_here(BASE, stop_after=2)
    assert steps_saved(train_here(BASE).folder) == [2, 4]


def test_they_leave_the_room_that_the_end_needs(train_here, watched, hurry, monkeypatch):
    hurry()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9000, 8000, 1000))
    run = train_here(watched)
    assert run.log.count("automatic checkpoints pause") == 1 and max(run.column("on_disk")) == 0


def test_they_get_rarer_and_take_a_small_share_of_the_time():
    intervals = [save_timer.first_interval_s(10**6)]
    for _ in range(5):
        intervals.append(save_timer.next_interval_s(intervals[-1], saving_s=0.1))
    assert intervals == [60, 120, 240, 480, 900, 900]
    assert save_timer.next_interval_s(60, saving_s=45) == 2250


@pytest.mark.parametrize("how", ["--stop-after", "signal"])
def test_a_stop_at_the_step_that_becomes_the_best_costs_a_callback_no_call(
    train_here, watched, how, monkeypatch
):
    content = recipe(watched, train={"eval_every": 2, "best": {}})
    unbroken = train_here(content, "unbroken")
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "3" if how == "signal" else "0")
        assert "Stopped after step 4" in train_here(content, stop_after=None if how == "signal" else 4).log
    assert unbroken.column("calls")[4] == 2  # step 4 was the best
    assert train_here(content).column("calls") == unbroken.column("calls")


@pytest.mark.parametrize(
    "note",
    ['{"format": 1, "step": 2}', '{"format": 1, "value": "low"}', pytest.param("[" * 10**5, id="deep")],
)
def test_a_best_json_that_was_edited_loses_nothing(train_here, note):
    content = recipe(BASE, train={"eval_every": 1, "best": {}})
    (train_here(content, stop_after=2).folder / "best.json").write_text(note)
    best = [(train_here(content, name).folder / "best.json").read_text() for name in ("run", "unbroken")]
    assert best[0] == best[1]


def test_the_next_run_clears_what_a_kill_left(train_here):
    folder = train_here(BASE, stop_after=2).folder
    for name in (
        ".best-old",
        ".best-new",
        ".writing-.best-new",
        ".writing-ema",
        "checkpoints/.writing-00000001",
    ):
        (folder / name).mkdir()
    (folder / ".writing-best.json").touch()
    train_here(BASE)
    assert {path.name for path in folder.rglob(".*")} == {".lock", ".started"}
    assert (folder / "best").exists()  # it was the only one


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (PermissionError(13, "Permission denied"), r"Permission denied\n.* Put that right"),
        (KeyError("dtype"), r"KeyError: 'dtype'\n.* Put that right"),
        (OSError(28, "No space left on device"), "Free some space"),
    ],
)
def test_a_failed_save_gives_its_real_cause(train_here, monkeypatch, error, words):
    def write(*_):
        raise error

    monkeypatch.setattr(Snapshot, "write", write)
    with pytest.raises(RunError, match=words):
        train_here(BASE)
