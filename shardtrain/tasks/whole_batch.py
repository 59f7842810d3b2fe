"""A loss in which the samples of a global batch meet, and so no sum over passes."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.config.plan import Plan
from shardtrain.data.feed import MicroBatch
from shardtrain.data.sources import Data
from shardtrain.errors import UserError
from shardtrain.factories import blame, load_factory
from shardtrain.models.buffers import buffers_restored
from shardtrain.seeds import drawing_apart, seed_pass
from shardtrain.tasks.base import Forward, Loss, PlainStep, Rows, Step, Task, copied
from shardtrain.tasks.custom import as_loss
from shardtrain.tasks.rows import as_rows, joined, widened
from shardtrain.tasks.whole_batch_step import WholeBatchStep
from shardtrain.transforms import Compiler


class WholeBatchTask(Task):
    """Held-out samples meet in runs of `batch_size`, in order."""

    counts_tokens = False
    batch_size: int | None = None  # `prepare` sets it; until then, all rows meet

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

    def prepare(self, plan: Plan, data: Data) -> None:
        self.batch_size = plan.train_batch_size

    def take_step(self, step: Step) -> None:
        WholeBatchStep(self, step).take()

    def plain_losses(self, step: PlainStep) -> Iterator[tuple[Loss, float]]:
        """One graph over all of the batch, and nothing is run twice. The rows `beside` get no gradient."""

        def encode(micro: MicroBatch) -> Rows:
            with step.draws(micro), step.autocast():
                return tuple(map(widened, self.encode(copied(micro.data, step.device), micro.samples)))

        if not step.micro_batches:
            return
        with torch.no_grad(), buffers_restored(self.model):
            encoded = {micro.offset: encode(micro) for micro in step.beside}
        encoded |= {micro.offset: encode(micro) for micro in step.micro_batches}
        rows = joined([encoded[offset] for offset in sorted(encoded)], self.rows_from, self.has_ragged_rows)
        if not step.number:
            seed_pass(step.device, step.seed, 0, offset=-1)
            for group in zip(*(tensor.split(step.batch_size) for tensor in rows), strict=True):
                yield self.batch_loss(*group), 1.0
            return
        with drawing_apart(step.device, step.seed, step.number):
            loss = self.batch_loss(*rows)
        yield loss, sum(micro.samples for micro in step.micro_batches) / len(rows[0])

    def sum_over_samples(self, batch: Any, samples: int) -> Tensor:
        """The samples are meant to meet, but only as rows."""
        rows = [row for row in self.encode(batch, samples) if row.is_floating_point()]
        return torch.stack([row.clamp(min=0).square().sum() for row in rows]).sum()

    def loss(self, batch: Any, samples: int) -> Loss:
        """In training, as if this micro-batch were the whole batch, which serves to size a pass."""
        rows = self.encode(batch, samples)
        if not self.model.training:
            return Loss(torch.zeros(()), 0, rows=rows)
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
