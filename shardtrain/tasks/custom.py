"""`model.loss`, and `model.predict` with `model.score`."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.config.schema.model import ModelConfig
from shardtrain.errors import UserError
from shardtrain.factories import blame, load_factory
from shardtrain.metric_names import HELD_OUT, OF_AN_EVALUATION, is_ours
from shardtrain.tasks.base import Forward, Loss, Rows, Sum, Task
from shardtrain.tasks.rows import as_rows, described
from shardtrain.transforms import Compiler


class UsersLoss(Task):
    def __init__(self, model: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__(model)
        self._function = function

    def tune(self, device: torch.device, compiler: Compiler) -> Forward:
        return Forward(leaves_model_as_is=True)

    def loss(self, batch: Any, samples: int) -> Loss:
        return as_loss(self._function(self.model, batch), samples, "model.loss")


class UsersScores:
    """Beside any task."""

    def __init__(self, model: nn.Module, predict: str, score: str) -> None:
        self._model: Any = model
        self._predict = load_factory(predict, "model.predict")
        self._score, self._score_reference = load_factory(score, "model.score"), score

    @classmethod
    def of(cls, config: ModelConfig, model: nn.Module) -> "UsersScores | None":
        return cls(model, config.predict, config.score) if config.predict and config.score else None

    def predict(self, batch: Any, samples: int) -> Rows:
        return as_rows(self._predict(self._model, batch), samples, "model.predict")

    def score(self, *rows: Tensor) -> Mapping[str, float]:
        with blame("model.score", self._score_reference):
            scores = self._score(*rows)
        if not isinstance(scores, Mapping):
            raise UserError(
                f"model.score must return a mapping of names to numbers, not {described(scores)}."
            )
        for name, value in scores.items():
            if not isinstance(name, str) or HELD_OUT + name.removeprefix(HELD_OUT) in OF_AN_EVALUATION:
                raise UserError(f"model.score: {name!r} is not free as a metric's name. Give it another.")
            if _scalar(value) is None:
                raise UserError(f"model.score: {name} must be one number, not {described(value)}.")
        return {name.removeprefix(HELD_OUT): float(value) for name, value in scores.items()}


def as_loss(result: Any, samples: int, key: str) -> Loss:
    """What the user's function `key` returned."""
    if isinstance(result, Mapping) and "loss" not in result:
        raise UserError(f"{key}: its mapping needs the `loss` to minimise, and has {list(result)}.")
    named = result if isinstance(result, Mapping) else {"loss": result}
    total, count = _summed(named["loss"], samples) or (None, 0)
    if not isinstance(total, Tensor):
        raise UserError(
            f"{key} must return a scalar tensor or (total, count), alone or as `loss` in a mapping, "
            f"not {described(named['loss'])}."
        )
    return Loss(
        total, count, {name: _metric(name, named[name], samples, key) for name in named if name != "loss"}
    )


def _metric(name: Any, value: Any, samples: int, key: str) -> tuple[Sum, Sum]:
    if not isinstance(name, str) or is_ours(name) or name.startswith(HELD_OUT):
        raise UserError(f"{key}: {name!r} is not free as a metric's name. Give it another.")
    if (summed := _summed(value, samples)) is None:
        raise UserError(
            f"{key}: the metric {name} must be a scalar or (total, count), not {described(value)}."
        )
    total, count = (part.detach() if isinstance(part, Tensor) else part for part in summed)
    return total, count


def _summed(value: Any, samples: int) -> tuple[Sum, Sum] | None:
    """A mean over the samples, or a total and a count, as the latter."""
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    total, count = map(_scalar, value if is_pair else (value, samples))
    if total is None or count is None:
        return None
    total = total.float() if isinstance(total, Tensor) else total
    return total if is_pair else total * samples, count


def _scalar(value: Any) -> Sum | None:
    if isinstance(value, Tensor):
        return value.reshape(()) if value.numel() == 1 else None
    return float(value) if isinstance(value, Real) or getattr(value, "shape", None) == () else None
