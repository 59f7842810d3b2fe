"""A loss in which the samples of a global batch meet, and so no sum over passes."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.errors import UserError
from shardtrain.factories import blame, load_factory
from shardtrain.tasks.base import Compiler, Forward, Loss, Rows, Task
from shardtrain.tasks.custom import as_loss
from shardtrain.tasks.rows import as_rows, widened


class WholeBatchTask(Task):
    """training/whole_batch.py takes its steps. Held-out samples meet in runs of `batch_size`, in order."""

    counts_tokens = False
    batch_size: int | None = None  # the job sets it; until then, all rows meet

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._device = torch.device("cpu")

    @abstractmethod
    def encode(self, batch: Any, samples: int) -> Rows: ...

    @abstractmethod
    def batch_loss(self, *rows: Tensor) -> Loss:
        """It gets fp32 in place of 16 bits, and runs outside autocast."""

    def tune(self, device: torch.device, compiler: Compiler) -> Forward:
        self._device = device
        return Forward(leaves_model_as_is=True)

    def rows_alone(self, batch: Any, samples: int) -> Loss:
        return Loss(torch.zeros(()), 0, rows=self.encode(batch, samples))

    def loss(self, batch: Any, samples: int) -> Loss:
        """In training, as if this micro-batch were the whole batch, which serves to size a pass."""
        if not self.model.training:
            return self.rows_alone(batch, samples)
        rows = self.encode(batch, samples)
        with torch.autocast(rows[0].device.type, enabled=False):
            return self.batch_loss(*map(widened, rows))

    @torch.no_grad()
    def score(self, *rows: Tensor) -> Mapping[str, float]:
        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
        for group in zip(*(tensor.split(self.batch_size or len(tensor)) for tensor in rows), strict=True):
            loss = self.batch_loss(*(tensor.to(self._device) for tensor in group))
            for name, pair in {"loss": (loss.total, loss.units), **loss.metrics}.items():
                sums[name] += torch.tensor(list(map(float, pair)), dtype=torch.float64)
        return {name: (total / count).item() for name, (total, count) in sums.items() if count}


class UsersBatchLoss(WholeBatchTask):
    rows_from = "model.encode"

    def __init__(self, model: nn.Module, encode: str, batch_loss: str) -> None:
        super().__init__(model)
        self._encode = load_factory(encode, "model.encode")
        self._batch_loss, self._reference = load_factory(batch_loss, "model.batch_loss"), batch_loss

    def encode(self, batch: Any, samples: int) -> Rows:
        return as_rows(self._encode(self.model, batch), samples, "model.encode")

    def batch_loss(self, *rows: Tensor) -> Loss:
        with blame("model.batch_loss", self._reference):
            loss = as_loss(self._batch_loss(*map(Tensor.clone, rows)), len(rows[0]), "model.batch_loss")
        if _reaches_a_parameter(loss.total, rows):
            raise UserError(
                "model.batch_loss: it reads a trainable tensor that is none of its arguments, which would "
                "never learn. Return that from model.encode, repeated for each sample."
            )
        return loss


def _reaches_a_parameter(total: Tensor, rows: Rows) -> bool:
    """Other than through `rows`."""
    seen, pending = {None, *(tensor.grad_fn for tensor in rows)}, [total.grad_fn]
    while pending:
        if (node := pending.pop()) in seen or node is None:
            continue
        seen.add(node)
        if (leaf := getattr(node, "variable", None)) is not None and all(leaf is not own for own in rows):
            return True
        pending += (child for child, _ in node.next_functions)
    return False
