"""TensorBoard, Weights & Biases and MLflow, through accelerate's tracker classes."""

import json
import logging
import math
import os
import re
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from shardtrain.config.files.document import leaves
from shardtrain.config.files.yaml_io import dump_yaml
from shardtrain.config.schema.recipe import LoggingConfig
from shardtrain.extras import require
from shardtrain.redaction import redact, with_placeholders
from shardtrain.terminal import log

EXTRAS = {"tensorboard": "plots", "wandb": "wandb", "mlflow": "mlflow"}
MAX_BACKLOG = 10_000  # lines that wait for one tracker
CLOSE_TIMEOUT_S = 30.0
_NOT_FOR_MLFLOW = re.compile(r"[^\w./ -]")
_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


class Trackers:
    """For the first rank only. Each tracker has a thread, so one that is slow or hangs costs no step.

    A tracker that fails, or falls too far behind, loses lines with a warning: metrics.jsonl has them all.
    """

    def __init__(self, config: LoggingConfig, output_dir: Path, recipe: dict[str, Any]) -> None:
        self._names = list(dict.fromkeys(config.trackers))
        self._senders: list[_Sender] = []
        self._run = _Run(config.project, output_dir.absolute(), with_placeholders(recipe))
        for name in self._names:
            for variable, value in _ENVIRONMENT.items():
                os.environ.setdefault(variable, value)
            require(name, EXTRAS[name])
            tracking = require("accelerate.tracking", EXTRAS[name])
            # accelerate's own logger needs a PartialState, which would take over the process group.
            tracking.logger = logging.getLogger(tracking.__name__)  # type: ignore[attr-defined]

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        if not self._names:
            return
        if not self._senders:  # the first step tells a resumed run from one that starts over in its folder
            self._run.load_ids(resumed=step > 1)
            self._senders = [_Sender(name, self._run) for name in self._names]
        numbers = {
            key: float(value)
            for key, value in metrics.items()
            if key != "step" and isinstance(value, int | float) and math.isfinite(value)
        }
        for sender in self._senders:
            sender.send(step, numbers)

    def close(self) -> None:
        for sender in self._senders:
            sender.finish()
        deadline = time.monotonic() + CLOSE_TIMEOUT_S
        for sender in self._senders:
            sender.join(deadline - time.monotonic())
            if sender.is_alive():
                log.warning(
                    f"logging.trackers: {sender.name} has not finished after {CLOSE_TIMEOUT_S:g} s, and may "
                    "lack the last steps. metrics.jsonl has them."
                )


def any_tracker_hangs() -> bool:
    """Whether `Trackers.close` gave up on one."""
    return any(isinstance(thread, _Sender) for thread in threading.enumerate())


class _Sender(threading.Thread):
    """Makes all of one tracker's calls, in order. MLflow's active run belongs to a thread, too."""

    def __init__(self, name: str, run: "_Run") -> None:
        super().__init__(name=name, daemon=True)
        self._run = run
        self._lines: SimpleQueue[tuple[int, dict[str, float]] | None] = SimpleQueue()
        self._overflowed = False
        self.start()

    def send(self, step: int, numbers: dict[str, float]) -> None:
        if not self.is_alive():
            return
        if self._lines.qsize() >= MAX_BACKLOG:
            with suppress(Empty):
                self._lines.get_nowait()
            if not self._overflowed:
                self._overflowed = True
                log.warning(
                    f"logging.trackers: {self.name} is {MAX_BACKLOG:,} lines behind, so it will miss the "
                    "oldest. metrics.jsonl has them."
                )
        self._lines.put((step, numbers))

    def finish(self) -> None:
        self._lines.put(None)

    def run(self) -> None:
        try:
            tracker, run_id = _STARTERS[self.name](self._run, self._run.ids.get(self.name))
            self._run.keep_id(self.name, run_id)
            for step, numbers in iter(self._lines.get, None):
                if self.name == "wandb":  # its own counter refuses the steps that a resumed run repeats
                    tracker.log({"step": step} | numbers)
                elif self.name == "mlflow":  # it refuses a name such as recall@5
                    tracker.log({_NOT_FOR_MLFLOW.sub("_", key): n for key, n in numbers.items()}, step=step)
                else:
                    tracker.log(numbers, step=step)
            tracker.finish()
        except Exception as error:  # each tracker has its own errors, and none is worth a run
            log.warning(f"logging.trackers: going on without {self.name}: {type(error).__name__}: {error}")


class _Run:
    def __init__(self, project: str, folder: Path, recipe: dict[str, Any]) -> None:
        self.project, self.folder, self.recipe = project, folder, recipe
        self._path, self._lock = folder / "trackers.json", threading.Lock()

    def load_ids(self, resumed: bool) -> None:
        """Each tracker's name for the run is kept, so that a resumed run continues it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if not resumed:
            self._path.unlink(missing_ok=True)
        self.ids: dict[str, str] = json.loads(self._path.read_text()) if self._path.exists() else {}

    def keep_id(self, tracker: str, run_id: str) -> None:
        with self._lock:
            self.ids[tracker] = run_id
            (partial := self._path.with_suffix(".partial")).write_text(json.dumps(self.ids))
            partial.replace(self._path)


def _started(tracker: Any) -> Any:
    tracker.main_process_only = False  # or it would ask a PartialState which process this is
    tracker.start()
    return tracker


def _start_tensorboard(run: _Run, run_id: str | None) -> tuple[Any, str]:
    from accelerate.tracking import TensorBoardTracker

    run_id = run_id or time.strftime("%Y%m%d-%H%M%S")
    tracker = _started(TensorBoardTracker(run_id, run.folder / "tensorboard"))
    tracker.log({"recipe": textwrap.indent(dump_yaml(run.recipe), "    ")}, step=0)
    return tracker, run_id


def _start_wandb(run: _Run, run_id: str | None) -> tuple[Any, str]:
    from accelerate.tracking import WandBTracker

    for variable in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        os.environ.setdefault(variable, str(run.folder / "wandb"))
    sys.argv[1:] = map(redact, sys.argv[1:])  # which it sends
    settings = {"console": "off"}  # it would otherwise wrap the stream that the progress display draws on
    tracker = _started(
        WandBTracker(
            run.project, name=run.folder.name, dir=run.folder, id=run_id, resume="allow", settings=settings
        )
    )
    tracker.run.define_metric("*", step_metric="step")
    tracker.store_init_configuration(run.recipe)
    return tracker, tracker.run.id


def _start_mlflow(run: _Run, run_id: str | None) -> tuple[Any, str]:
    import mlflow
    from accelerate.tracking import MLflowTracker

    if "MLFLOW_TRACKING_URI" not in os.environ:
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # the one local store that needs no database
        mlflow.set_tracking_uri((run.folder / "mlflow").as_uri())
        os.environ.pop("MLFLOW_TRACKING_URI", None)  # that call exports it, as if the user had
    tracker = _started(MLflowTracker(run.project, run_id=run_id, run_name=run.folder.name))
    if run_id is None:  # MLflow refuses to change a parameter, and a resumed run may be longer
        tracker.store_init_configuration({key: str(value)[:500] for key, value in leaves(run.recipe)})
    return tracker, tracker.active_run.info.run_id


_STARTERS: dict[str, Callable[[_Run, str | None], tuple[Any, str]]] = {
    "tensorboard": _start_tensorboard,
    "wandb": _start_wandb,
    "mlflow": _start_mlflow,
}
