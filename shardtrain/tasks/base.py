"""What the trainer may ask of a task, and a task of the trainer."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from shardtrain.config.plan import Plan
from shardtrain.config.schema.recipe import Recipe
from shardtrain.config.splits import ONLY_LANGUAGE_MODELS
from shardtrain.data.feed import MicroBatch
from shardtrain.data.formats.base import Format
from shardtrain.data.sources import Data
from shardtrain.distributed.mesh import Mesh
from shardtrain.distributed.world import Group
from shardtrain.errors import UserError
from shardtrain.hf.towers import leave_unused
from shardtrain.sampling.sampler import Sampler
from shardtrain.terminal import warn_once
from shardtrain.transforms import Compiler

if TYPE_CHECKING:  # it is a task itself
    from shardtrain.tasks.reference_model import Frozen

Result = TypeVar("Result")
Sum = Tensor | float
Rows = tuple[Tensor, ...]  # each with a row for each sample


class Loss(NamedTuple):
    """A step minimises the sum of the totals over the sum of the counts, across all passes and ranks."""

    total: Tensor
    units: Sum  # the count: how many tokens, boxes or samples `total` sums
    metrics: Mapping[str, tuple[Sum, Sum]] = MappingProxyType({})  # other totals and counts, for the log
    rows: Rows = ()  # in evaluation: for `Task.score`


LossFunction = Callable[[Any, int], Loss]  # of a batch, and how many samples it has


class Caller(Protocol):
    """What a task needs of an engine to run its model outside a training pass."""

    def call(self, function: Callable[[Any, int], Result], batch: Any, samples: int) -> Result:
        """Without gradients, and with the weights gathered as in a pass. All ranks must call together."""


class SamplingEngine(Protocol):
    """What a task needs of an engine to have its model write."""

    mesh: Mesh

    def write(self, function: Callable[[Sampler], Result]) -> Result:
        """All ranks of `mesh.in_step` must call together. Each may then sample as much as it likes."""


class Step(SamplingEngine, Protocol):
    """The passes of one step on this rank. Every rank of `mesh.in_step` must make the same calls."""

    number: int
    seed: int
    micro_batches: Sequence[MicroBatch]
    dtype: torch.dtype  # of the passes
    may_run_new_code: bool  # in a process's first step; or in all, since a compiler may switch at any time

    def call(self, function: Callable[[Any, int], Result], micro: MicroBatch) -> Result:
        """Without gradients, on a copy of the batch, and with the random draws of its training pass."""

    def train(
        self, micro_batches: Sequence[MicroBatch], loss: Callable[[MicroBatch, Any], Loss] | None = None
    ) -> None:
        """Once, and last: a forward and backward pass over each, from the buffers that the step began with.

        `loss` takes the place of the task's, and gets the micro-batch and its data on the device.
        """


class PlainStep(NamedTuple):
    """A step with no engine, in one process. Step 0 stands for an evaluation."""

    number: int
    seed: int
    micro_batches: Sequence[MicroBatch]
    beside: Sequence[MicroBatch]  # those of replicas that keep their own gradients
    batch_size: int
    device: torch.device
    draws: Callable[[MicroBatch], AbstractContextManager[Any]]  # around a forward and backward pass
    autocast: Callable[[], AbstractContextManager[Any]]


class Forward(NamedTuple):
    """What an engine may assume of the model's forward pass."""

    is_fixed: bool = False  # it runs the same modules in the same order, whatever the batch
    self_contained: tuple[nn.Module, ...] = ()  # besides blocks: their weights are read only in their calls
    leaves_model_as_is: bool = False  # the loss does not alter the model for the time of its call


class Task(ABC):
    """What is learnt. Its spec, in config/schema/task.py, has what must be known before it is built."""

    readers: ClassVar[Mapping[str, type[Format]]] = {}  # by `data.format`, where it reads files its own way
    frozen: "Frozen | None" = None  # a model that it consults, which needs an engine too
    is_trained = True
    is_causal = False  # whether `tune` may have the model attend without a mask
    counts_tokens = True  # where the samples have tokens; otherwise its loss counts the samples
    takes_any_order = True  # whether a step's samples may be dealt to its passes by length
    rows_from = "task"  # what a message about `Loss.rows` names
    has_ragged_rows = False  # whether passes may differ in their rows' shapes, which zeros then pad

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = model

    @classmethod
    def of(cls, recipe: Recipe, model: nn.Module, frozen: "Frozen | None") -> "Task":
        """`frozen` is the model that its spec consults."""
        return cls(model)

    def prepare(self, plan: Plan, data: Data) -> None:  # noqa: B027
        """Before a run. It may refuse."""

    @abstractmethod
    def loss(self, batch: Any, samples: int) -> Loss:
        """The names of its metrics may differ between passes and ranks."""

    def take_step(self, step: Step) -> None:
        """The passes that give a step its gradient. A task that changes them changes `plain_losses` too."""
        step.train(step.micro_batches)

    def plain_losses(self, step: PlainStep) -> Iterator[tuple[Loss, float]]:
        """For `verify` to differentiate, each with the share of its total and count that is this step's."""
        for micro in step.micro_batches:
            with step.draws(micro):
                with step.autocast():
                    loss = self.loss(self.to_device(micro.data, step.device), micro.samples)
                yield loss, 1.0
        leave_unused(self.model, [micro.data for micro in step.micro_batches if micro.samples])

    def held_out_passes(
        self, micro_batches: Iterable[MicroBatch], engine: SamplingEngine
    ) -> Iterable[MicroBatch]:
        """What an evaluation gives to `loss`, one for each of these. All ranks ask together."""
        return micro_batches

    def sum_over_samples(self, batch: Any, samples: int) -> Tensor:
        """A scalar to which each sample should add its own part, whatever else is in the micro-batch."""
        return self.loss(batch, samples).total

    def score(self, *rows: Tensor) -> Mapping[str, float]:
        """Metrics that are no ratio of sums, from the `Loss.rows` of every held-out sample, once each and in
        the data's order. It runs on the first rank, on the host."""
        return {}

    def samples_of_rows(self, batch: Any, samples: int) -> list[list[int]]:
        """For each call of the model on a batch that is still on the host, the sample that each row is of."""
        return [list(range(samples))]

    def accepts(self, batch: Any) -> bool:
        return True

    def tune(self, device: torch.device, compiler: Compiler) -> Forward:
        """Switch to quicker ways to the same loss, before an engine takes the model. `verify` does not."""
        return Forward()

    def split_sequences(self, group: Group, tensor_ranks: int) -> None:
        """After `tune`. From now on each rank takes a slice of every row, and comes to the whole loss."""
        raise UserError(f"backend.context_parallel: {ONLY_LANGUAGE_MODELS}")

    def to_device(self, batch: Any, device: torch.device) -> Any:
        return batch if device.type == "cpu" else tree_map(lambda leaf: _move(leaf, device), batch)


def copied(batch: Any, device: torch.device) -> Any:
    """On the device, for code that may take the batch apart while another pass still needs it."""

    def copy_of(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=True, copy=True)
        return _move(copy.deepcopy(leaf), device)

    return tree_map(copy_of, batch)


def tokens_in(batch: Any) -> int:
    return batch["input_ids"].numel() if isinstance(batch, Mapping) and "input_ids" in batch else 0


def logits_of(output: Any) -> Any:
    return output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)


def warn_of_unused_losses(output: Any) -> None:
    for name in output if isinstance(output, Mapping) else ():
        if str(name).endswith("loss") and getattr(output[name], "requires_grad", False):
            warn_once(
                f"model: it returns `{name}`, which the default loss leaves out. For that, give model.loss."
            )


def _move(leaf: Any, device: torch.device) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.to(device, non_blocking=True)
    return leaf.to(device) if hasattr(leaf, "to") else leaf
