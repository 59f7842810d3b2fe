"""metrics.jsonl: a line for each step and each evaluation, and each of them once."""

import json
import math
from pathlib import Path
from typing import Any

from shardtrain.errors import RunError

Metrics = dict[str, Any]
COMPLETIONS = "completions.jsonl"  # is kept in the same way. Its lines have a `split`


class MetricsLog:
    def __init__(self, path: Path, resumed_step: int) -> None:
        self._path = path
        self._evaluations: list[Metrics] = []  # of the step that the run resumes from
        try:
            kept_bytes = self._length_through(resumed_step)
            self._file = path.open("ab", buffering=0)
            self._file.truncate(kept_bytes)  # later steps were lost with the process, and will come again
        except OSError as error:
            raise RunError(f"Cannot write {path}: {error.strerror}.") from error

    def has_evaluated(self, step: int) -> bool:
        return any(earlier["step"] == step for earlier in self._evaluations)

    def write(self, metrics: Metrics) -> None:
        """An evaluation that is there already is left out; one of other held-out data is added."""
        if "eval_loss" in metrics and any(_repeats(metrics, earlier) for earlier in self._evaluations):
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
                    is_later = metrics["step"] > step
                except (ValueError, TypeError, KeyError):  # half a line, or one that the user added
                    length = position if line.endswith(b"\n") else length
                    continue
                if is_later or not line.endswith(b"\n"):
                    break
                length = position
                is_evaluation = "eval_loss" in metrics or metrics.get("split") in ("eval", "fixed")
                if is_evaluation and metrics["step"] == step:
                    self._evaluations.append(metrics)
        return length


def _repeats(evaluation: Metrics, earlier: Metrics) -> bool:
    if any(evaluation[key] != earlier.get(key) for key in ("step", "eval_samples")):
        return False
    losses = _finite(evaluation["eval_loss"]), earlier["eval_loss"]
    return losses[0] == losses[1] or (None not in losses and math.isclose(*losses, rel_tol=1e-5))


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value  # JSON has no NaN
