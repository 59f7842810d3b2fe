"""`shardtrain.run`: the command of that name, from Python.

The ranks are always new processes that import only shardtrain. So the caller needs no main guard, keeps its
own signals, threads and GPU state, and may call again.
"""

import codecs
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from shardtrain.errors import RunError, Stopped, UserError
from shardtrain.storage import as_path
from shardtrain.terminal import FAILURE_FILE

_POLL_INTERVAL_S = 0.1
_calls = count()


@dataclass(frozen=True)
class Result:
    """What a run has left in its `output_dir`. A folder that it has not written is None."""

    output_dir: Path
    final: Path | None
    best: Path | None
    ema: Path | None
    checkpoint: Path | None
    """The newest."""
    metrics: dict[str, Any]
    """The latest value of each key in metrics.jsonl, such as `step`, `loss` and `eval_loss`."""
    history: list[dict[str, Any]] = field(repr=False)
    """Every line of metrics.jsonl, also those from before a resume."""


def run(
    recipe: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | Sequence[str] | None = None,
    nproc: int | None = None,
    *,
    resume: str | os.PathLike[str] = "auto",
    stop_after: int | None = None,
    allow_changes: bool = False,
) -> Result:
    """Train from a recipe's file or from a mapping, or resume its run.

    `overrides` is `{"optimizer.lr": 3e-4}` or `["optimizer.lr=3e-4"]`. The other arguments are the command's
    flags. Raises `UserError` for wrong input, `Stopped` after a signal or the time limit, else `RunError`.
    """
    from shardtrain.config.loading.from_python import as_arguments  # pydantic is slow to import

    flags = [f"--resume={as_path(resume)}", *(["--allow-changes"] if allow_changes else [])]
    for name, value in {"nproc": nproc, "stop_after": stop_after}.items():
        if value is not None and (type(value) is not int or value < 1):
            raise UserError(f"{name} must be a whole number from 1 on, not {value!r}.")
        flags += [] if value is None else [f"--{name.replace('_', '-')}={value}"]
    with tempfile.TemporaryDirectory(prefix="shardtrain-") as scratch:
        arguments, secrets, output_dir = as_arguments(recipe, overrides or (), Path(scratch))
        failure = Path(scratch, "failure")
        if status := _call(["run", *flags, "--", *arguments], secrets, failure):
            message = failure.read_text(encoding="utf-8").strip() if failure.exists() else ""
            raise _exception(status, re.sub(rf"{re.escape(scratch)}/recipe\.yaml\S* +", "", message))
    return _result(output_dir)


def _call(arguments: list[str], secrets: dict[str, str], failure: Path) -> int:
    environment = os.environ | {
        **secrets,
        FAILURE_FILE: str(failure),
        "SHARDTRAIN_CALL": f"-call-{next(_calls)}",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # for `package.module:name`
        "PYTHONIOENCODING": "utf-8",
    }
    command = [sys.executable, "-u", "-m", "shardtrain.cli.called", str(os.getpid()), *arguments]
    # A notebook shows only what goes through `sys.stderr`. A pipe would break, and with it the last save,
    # if this process died. A terminal is left to the progress bar.
    with (path := failure.with_name("output")).open("ab") as file, path.open("rb") as written:
        output = None if sys.stderr.isatty() else file
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        interrupt = None
        while True:
            try:
                _relay(written, process)
                break
            except KeyboardInterrupt as error:  # the first has the run save, and a second ends it
                interrupt = error
                process.send_signal(signal.SIGINT)
    if interrupt:
        raise interrupt
    return process.returncode


def _relay(output: BinaryIO, process: subprocess.Popen[bytes]) -> None:
    decoder, has_ended = codecs.getincrementaldecoder("utf-8")(errors="replace"), False
    while not has_ended:
        time.sleep(_POLL_INTERVAL_S)
        has_ended = process.poll() is not None
        print(decoder.decode(output.read()), end="", file=sys.stderr, flush=True)


def _exception(status: int, message: str) -> Exception:
    if status == Stopped.exit_status:
        return Stopped("The run saved and stopped before its end. The same call resumes it.")
    cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
    kind = UserError if status == UserError.exit_status else RunError
    return kind(message or f"The run {cause}. Its output may say why.")


def _result(output_dir: Path) -> Result:
    history = []
    for line in (output_dir / "metrics.jsonl").read_bytes().splitlines():
        try:
            history += [values] if isinstance(values := json.loads(line), dict) else []
        except ValueError:  # one that the user added
            continue
    final, best, ema = (
        path if (path := output_dir / name).is_dir() else None for name in ("final", "best", "ema")
    )
    checkpoint = max(output_dir.glob("checkpoints/step-" + "[0-9]" * 8), default=None)
    latest = {key: value for line in history for key, value in line.items()}
    return Result(output_dir, final, best, ema, checkpoint, latest, history)
