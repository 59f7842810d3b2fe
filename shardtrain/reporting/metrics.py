"""metrics.jsonl: a line for each step and each evaluation, and each of them once."""

import json
import math
from pathlib import Path
from typing import Any

from shardtrain.errors import RunError

Metrics = dict[str, Any]


class MetricsLog:
    def __init__(self, path: Path, resumed_step: int) -> None:
        self._path = path
        self._evaluated_step = -1
        kept_bytes = self._length_through(resumed_step)
        self._file = path.open("ab", buffering=0)
        self._file.truncate(kept_bytes)  # later steps were lost with the process, and will come again

    def write(self, metrics: Metrics) -> None:
        if "eval_loss" in metrics and metrics["step"] == self._evaluated_step:
            return
        try:
            self._file.write(
                f"{json.dumps({key: _finite(value) for key, value in metrics.items()})}\n".encode()
            )
        except OSError as error:
            raise RunError(f"Cannot write {self._path}: {error}. Earlier checkpoints are whole.") from error

    def close(self) -> None:
        self._file.close()

    def _length_through(self, step: int) -> int:
        if not self._path.exists():
            return 0
        length = position = 0
        with self._path.open("rb") as file:
            for line in file:
                position += len(line)
                try:
                    metrics = json.loads(line)
                except ValueError:
                    continue
                if metrics["step"] > step or not line.endswith(b"\n"):
                    break
                length = position
                if "eval_loss" in metrics:
                    self._evaluated_step = metrics["step"]
        return length


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value  # JSON has no NaN
