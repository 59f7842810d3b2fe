"""A loss in which the samples of a global batch meet, and so no sum over passes."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardtrain.config.plan import Plan
from shardtrain.data.feed import MicroBatch
from shardtrain.data.sources import Data
from shardtrain.distributed.collectives import differentiable
from shardtrain.distributed.world import Group
from shardtrain.errors import UserError
from shardtrain.factories import blame, load_factory
from shardtrain.models.buffers import buffers_restored
from shardtrain.models.dropout import usual_dropout
from shardtrain.seeds import drawing_apart, seed_pass
from shardtrain.tasks.base import Forward, Loss, PlainStep, Rows, Step, Task, copied
from shardtrain.tasks.custom import as_loss
from shardtrain.tasks.rows import Shapes, as_rows, common_shapes, joined, padded_to, shapes_of, widened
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


class _Pass(NamedTuple):
    """What the other ranks are told of one."""

    offset: int
    samples: int
    shapes: Shapes


class _Solution(NamedTuple):
    loss: Loss  # of the whole batch
    rows: Rows
    gradients: Sequence[Tensor | None]  # None where the loss does not depend on the rows
    starts: dict[int, int]  # a pass's first row, by its offset


class WholeBatchStep:
    """It takes the memory of one pass, plus the encoded rows.

    Every pass first runs without gradients. The ranks share the rows, and each works out the loss and its
    gradient by the rows. Then every pass runs again, with the same random draws and buffers, and carries its
    rows' gradient back through the model. Where a rank has only one pass, the sharing happens inside it.
    """

    def __init__(self, task: WholeBatchTask, step: Step) -> None:
        self._task, self._step = task, step
        self._solution: _Solution | None = None
        self._is_one_pass = len(step.micro_batches) == 1
        self._is_checked = step.may_run_new_code and not self._is_one_pass
        self._drifts: list[Tensor] = []

    def take(self) -> None:
        step = self._step
        if not self._is_one_pass:
            self._solution = self._solve([(micro, self._rehearse(micro)) for micro in step.micro_batches])
        step.train(step.micro_batches, self._replay)
        if self._is_checked:
            self._require_same_rows()

    def _require_same_rows(self) -> None:
        """Gradients that were worked out for other rows are wrong."""
        allowed = max(1e-3, 8 * torch.finfo(self._step.dtype).eps)
        if any(self._step.mesh.in_step.gather(any(drift > allowed for drift in self._drifts))):
            raise UserError(
                f"{self._task.rows_from}: a micro-batch gave other rows when it was run again with the same "
                "seed and buffers. Draw only from the global generators of torch, NumPy and Python, keep "
                "state in buffers, and try without backend.compile. With one pass on each rank, nothing "
                "is run twice."
            )

    def _rehearse(self, micro: MicroBatch) -> Rows:
        rows = self._step.call(self._task.encode, micro)
        return tuple(tensor.clone() for tensor in rows)  # a view would keep all that it views

    def _solve(self, encoded: list[tuple[MicroBatch, Rows]]) -> _Solution | None:
        """None if there is no sample, as for an independent replica in an epoch's short last batch."""
        mesh, world = self._step.mesh, self._step.mesh.world
        mine = {micro.offset: rows for micro, rows in encoded if micro.samples and mesh.counts_samples}
        rows, starts = _shared(mine, encoded[0][1], self._task, mesh.in_step, world.device)
        if not starts:
            return None
        leaves = [tensor.requires_grad_() for tensor in rows if tensor.is_floating_point()]
        with (
            drawing_apart(world.device, self._step.seed, self._step.number),
            torch.autocast(world.device.type, enabled=False),
            usual_dropout(),
        ):
            loss = self._task.batch_loss(*rows)
            if not loss.total.requires_grad:
                raise UserError(
                    "model.batch_loss: its result does not depend on the rows of model.encode. "
                    "Where there is nothing to learn, return them times zero."
                )
            found = iter(torch.autograd.grad(loss.total, leaves, allow_unused=True))
        gradients = [next(found) if tensor.is_floating_point() else None for tensor in rows]
        world.tick()
        return _Solution(
            loss._replace(total=loss.total.detach()), tuple(map(Tensor.detach, rows)), gradients, starts
        )

    def _replay(self, micro: MicroBatch, batch: Any) -> Loss:
        """This pass's share of the loss, with the gradient that the whole loss has by its rows."""
        rows = self._task.encode(batch, samples := micro.samples)
        if self._is_one_pass:
            self._solution = self._solve([(micro, tuple(map(Tensor.detach, rows)))])
        solution, carrier = self._solution, rows[0].new_zeros((), dtype=torch.float32)
        for index, tensor in enumerate(map(widened, rows)):
            if solution is not None and solution.gradients[index] is None:
                continue
            if solution is None or not samples:  # a filler reaches the same parameters, with zeros
                carrier = carrier + tensor[:0].sum()
                continue
            start = solution.starts[micro.offset]
            own = (slice(start, start + samples), *map(slice, tensor.shape[1:]))
            carrier = carrier + _carry(tensor, solution.gradients[index][own])  # type: ignore[index]
            if self._is_checked:
                before = solution.rows[index][own]
                self._drifts.append((tensor.detach() - before).norm() / before.norm())
        if solution is None:
            return Loss(carrier, 0)
        loss, share = solution.loss, samples / len(solution.rows[0])
        metrics = {name: (total * share, count * share) for name, (total, count) in loss.metrics.items()}
        return Loss(carrier + loss.total * share, loss.units * share, metrics)


# Zero, with a given gradient by the rows.
_carry = differentiable(lambda rows, _: rows.new_zeros((), dtype=torch.float32), torch.mul)


def _shared(
    mine: dict[int, Rows], like: Rows, task: WholeBatchTask, ranks: Group, device: torch.device
) -> tuple[Rows, dict[int, int]]:
    """Every rank's rows in the batch's order, and the first row of each pass by its offset."""
    told = ranks.gather([_Pass(offset, len(rows[0]), shapes_of(rows)) for offset, rows in mine.items()])
    if not (passes := sorted(each for of_rank in told for each in of_rank)):
        return (), {}
    *firsts, samples = accumulate((each.samples for each in passes), initial=0)
    starts = {each.offset: first for each, first in zip(passes, firsts, strict=True)}
    shapes = common_shapes([each.shapes for each in passes], task.rows_from, task.has_ragged_rows)
    wholes = []
    for index, (example, shape) in enumerate(zip(map(widened, like), shapes, strict=True)):
        # A sum with zeros is exact, and unlike an all-gather takes shares of any size.
        dtype = example.dtype if example.is_floating_point() else torch.int64
        whole = torch.zeros(samples, *shape, dtype=dtype, device=device)
        for offset, rows in mine.items():
            whole[starts[offset] : starts[offset] + len(rows[index])] = padded_to(rows[index], shape)
        wholes.append(ranks.sum_(whole).to(example.dtype))
    return tuple(wholes), starts
