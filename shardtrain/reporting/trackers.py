"""TensorBoard, Weights & Biases and MLflow, through accelerate's tracker classes."""

import json
import logging
import math
import os
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardtrain.config.document import leaves
from shardtrain.config.schema.recipe import LoggingConfig
from shardtrain.config.yaml_io import dump_yaml
from shardtrain.extras import require
from shardtrain.terminal import log

EXTRAS = {"tensorboard": "plots", "wandb": "wandb", "mlflow": "mlflow"}
_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


class Trackers:
    """For the first rank only. A tracker that fails is dropped with a warning: metrics.jsonl has it all."""

    def __init__(self, config: LoggingConfig, output_dir: Path, recipe: dict[str, Any]) -> None:
        self._waiting = list(dict.fromkeys(config.trackers))
        self._open: dict[str, Any] = {}
        self._run = _Run(config.project, output_dir.absolute(), recipe)
        self._ids_file = output_dir / "trackers.json"
        for name in self._waiting:
            for variable, value in _ENVIRONMENT.items():
                os.environ.setdefault(variable, value)
            require(name, EXTRAS[name])
            tracking = require("accelerate.tracking", EXTRAS[name])
            # accelerate's own logger needs a PartialState, which would take over the process group.
            tracking.logger = logging.getLogger(tracking.__name__)  # type: ignore[attr-defined]

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        if self._waiting:
            self._start(resumed=step > 1)
        numbers = {
            key: float(value)
            for key, value in metrics.items()
            if key != "step" and isinstance(value, int | float) and math.isfinite(value)
        }
        for name, tracker in list(self._open.items()):
            with self._guard(name):
                if name == "wandb":  # its own counter refuses the steps that a resumed run repeats
                    tracker.log({"step": step} | numbers)
                else:
                    tracker.log(numbers, step=step)

    def close(self) -> None:
        for name, tracker in list(self._open.items()):
            with self._guard(name):
                tracker.finish()
        self._open.clear()

    def _start(self, resumed: bool) -> None:
        """Waits for the first step, which tells a resumed run from one that starts over in its folder."""
        ids = json.loads(self._ids_file.read_text()) if resumed and self._ids_file.exists() else {}
        self._run.folder.mkdir(parents=True, exist_ok=True)
        for name in self._waiting:
            with self._guard(name):
                self._open[name], ids[name] = _STARTERS[name](self._run, ids.get(name))
        self._waiting = []
        partial = self._ids_file.with_suffix(".partial")
        partial.write_text(json.dumps(ids))
        partial.replace(self._ids_file)

    @contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each tracker has its own errors, and none is worth a run
            self._open.pop(name, None)
            log.warning(f"logging.trackers: going on without {name}: {type(error).__name__}: {error}")


@dataclass(frozen=True)
class _Run:
    project: str
    folder: Path
    recipe: dict[str, Any]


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
