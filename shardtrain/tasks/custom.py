"""`model.loss`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from shardtrain.errors import UserError
from shardtrain.tasks.base import Loss, Task


class UsersLoss(Task):
    def __init__(self, model: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__(model)
        self._function = function

    def loss(self, batch: Any, samples: int) -> Loss:
        match self._function(self.model, batch):
            case Tensor() as mean if mean.numel() == 1:
                return Loss(mean.reshape(()).float() * samples, samples)
            case (Tensor() as total, count) if total.numel() == 1:
                return Loss(total.reshape(()).float(), count)
            case other:
                found = f"shape {list(other.shape)}" if isinstance(other, Tensor) else type(other).__name__
                raise UserError(f"model.loss must return a scalar tensor or (total, count), not {found}.")
