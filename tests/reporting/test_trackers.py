import json
import os
import subprocess
import sys
import threading

import pytest

from shardtrain.config.schema.recipe import LoggingConfig
from shardtrain.errors import UserError
from shardtrain.reporting import trackers as trackers_module
from shardtrain.reporting.trackers import Trackers
from tests.support import mishaps
from tests.support.forked import Forked
from tests.support.ranks import recipe, write_recipe

# Two turns of one run, as the first of two ranks. A PartialState would start a process group here.
TWO_TURNS = """
import json, sys
from pathlib import Path
from shardtrain.config.schema.recipe import LoggingConfig
from shardtrain.reporting.trackers import Trackers

ids = []
for steps in ([1, 2], [3]):
    config = LoggingConfig(trackers=["tensorboard", "wandb", "mlflow"])
    trackers = Trackers(config, Path("run"), {"train": {"steps": steps[-1]}})
    for step in steps:
        trackers.log(step, {"step": step, "loss": 1 / 2**step, "grad_norm": None})
    trackers.close()
    ids.append(json.loads(Path("run/trackers.json").read_text()))

import mlflow, torch
from accelerate import PartialState
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

events = EventAccumulator(f"run/tensorboard/{ids[0]['tensorboard']}").Reload()
history = mlflow.MlflowClient().get_metric_history(ids[0]["mlflow"], "loss")
print(json.dumps({
    "ids": ids,
    "tensorboard": [[event.step, event.value] for event in events.Scalars("loss")],
    "mlflow": sorted([metric.step, metric.value] for metric in history),
    "distributed": torch.distributed.is_initialized() or bool(PartialState._shared_state),
}))
"""


@pytest.mark.slow
def test_a_resumed_run_continues_in_every_tracker(tmp_path):
    inherited = {
        key: value for key, value in os.environ.items() if not key.startswith(("WANDB", "MLFLOW", "XDG"))
    }
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "HOME": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", TWO_TURNS],
        cwd=tmp_path,
        env=inherited | offline | rank,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0 and "going on without" not in result.stderr, result.stderr
    seen = json.loads(result.stdout.splitlines()[-1])

    assert seen["tensorboard"] == seen["mlflow"] == [[1, 0.5], [2, 0.25], [3, 0.125]]
    assert seen["ids"][0] == seen["ids"][1] and not seen["distributed"]
    wandb_files = list(tmp_path.glob(f"run/wandb/offline-run-*/run-{seen['ids'][0]['wandb']}.wandb"))
    assert b"0.125" in b"".join(path.read_bytes() for path in wandb_files)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"pip install 'accelerate>=[\d.]+' 'wandb>=[\d.]+'$"):
        Trackers(LoggingConfig(trackers=["wandb"]), tmp_path, {})


class Gated:
    """A tracker whose server answers only once the gate is open."""

    def __init__(self):
        self.gate, self.calls = threading.Event(), []

    def start(self, run, run_id):
        assert self.gate.wait(60)
        return self, "id"

    def log(self, numbers, step):
        self.calls.append(step)

    def finish(self):
        self.calls.append("finish")


def test_a_slow_tracker_holds_up_nobody_and_gets_the_newest_lines_in_order(tmp_path, monkeypatch):
    slow, quick, warnings = Gated(), Gated(), []
    quick.gate.set()
    monkeypatch.setattr(trackers_module, "require", lambda *_: Gated)
    monkeypatch.setattr(trackers_module, "_STARTERS", {"mlflow": slow.start, "tensorboard": quick.start})
    monkeypatch.setattr(trackers_module, "MAX_BACKLOG", 3)
    monkeypatch.setattr(trackers_module.log, "warning", warnings.append)
    trackers = Trackers(LoggingConfig(trackers=["mlflow", "tensorboard"]), tmp_path, {})
    for step in range(1, 9):
        trackers.log(step, {"loss": 1.0})
        while step not in quick.calls:
            assert not slow.gate.wait(0.001)
    slow.gate.set()
    trackers.close()
    assert (slow.calls, quick.calls) == ([6, 7, 8, "finish"], [*range(1, 9), "finish"])
    assert len(warnings) == 1 and "mlflow is 3 lines behind" in warnings[0]


@pytest.mark.slow
def test_a_hung_tracker_stops_neither_training_nor_the_exit(tmp_path):
    path = write_recipe(tmp_path, recipe(logging={"trackers": ["tensorboard"]}))
    status, output = Forked(mishaps.run_with_a_hung_tracker, "run", path).finish()
    assert status == 0 and "tensorboard has not finished" in output and "Done" in output, output


def test_no_trackers_leave_no_files(tmp_path):
    trackers = Trackers(LoggingConfig(), tmp_path, {})
    trackers.log(1, {"loss": 1.0})
    trackers.close()
    assert not list(tmp_path.iterdir())
