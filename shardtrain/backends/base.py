"""What the training loop may ask of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import chain
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn

from shardtrain.backends.guards import ReplicaWriteGuard, WriteGuard, refuse_renormalised_embeddings
from shardtrain.backends.objective import Objective
from shardtrain.backends.sampling import agreed_free_memory, without_engine_hooks
from shardtrain.distributed.mesh import Mesh
from shardtrain.distributed.shard import Shard
from shardtrain.errors import UserError
from shardtrain.hf.attention import masks_restored
from shardtrain.models.attention_kernels import LengthWatch
from shardtrain.models.modes import evaluating
from shardtrain.sampling.peers import Peers
from shardtrain.sampling.sampler import ModelSampler, Sampler
from shardtrain.tasks.base import Caller, Loss, LossFunction, Result, SamplingEngine, Sum

_SHARDED_HINT = (
    "If this runs under ddp: a sharded backend gathers a block's weights only while the block is called "
    "(backend.blocks: [] gathers all), and in 16 bits the weights themselves are 16-bit."
)
_REENTRANT_HINT = "If the model calls torch's `checkpoint` itself, ddp needs use_reentrant=False."


class Backend(Caller, SamplingEngine, Protocol):
    objective: Objective
    mesh: Mesh
    shards: list[Shard]  # one for each parameter, in the same order on every rank

    def train_pass(
        self, batch: Any, samples: int, weight: float, last: bool, function: LossFunction | None = None
    ) -> tuple[Loss, set[str]]:
        """Add the gradient of `weight` × the batch's total. Returns the loss and the parameters it skips.

        `function` takes the place of the task's loss.
        """

    def gradients(self) -> list[Shard]:
        """After a step's last pass: the trainable shards, with their gradients."""

    def failed_checks(self) -> Sum:
        """After a step's last pass. Unless it adds up to 0 over the ranks, all of them must `refuse`."""

    def refuse(self) -> NoReturn:
        """Say what the model did that the engine got wrong."""

    def commit(self) -> None:
        """After the update, or in its place: make the model compute with the shards' weights."""

    def refresh(self) -> None:
        """The same between two steps, after a write to the trainable shards."""


class Check(Protocol):
    """For something that an engine would get wrong in silence."""

    def failed_checks(self) -> Sum: ...

    def finding(self) -> str | None: ...

    def clear(self) -> None: ...


class Engine(ABC):
    """What the three real backends share."""

    shards: list[Shard]
    _engine: Callable[..., tuple[Tensor, Loss]]

    def __init__(self, objective: Objective, mesh: Mesh, sharded: bool) -> None:
        self.objective = objective
        self.mesh = mesh
        self._sharded = sharded
        self._weight_bytes = objective.elements_of(objective.parameters()) * objective.dtype.itemsize
        self._checks: list[Check] = []
        self._lengths = LengthWatch()
        self._always_unused: set[str] | None = None
        # Tensors that autograd may reach, by the name of the trainable parameter that each stands for.
        self._leaves = {name: p for name, p in objective.model.named_parameters() if p.requires_grad}
        if sharded or mesh.world.size > 1:
            refuse_renormalised_embeddings(objective.model)
        if not sharded and mesh.world.size > 1:
            self._guard_against_writes([])

    def train_pass(
        self, batch: Any, samples: int, weight: float, last: bool, function: LossFunction | None = None
    ) -> tuple[Loss, set[str]]:
        if not last or self.objective.casts_twice:
            self.objective.copies.make()
        try:
            with (
                masks_restored(self.objective.model),
                self._lengths.choosing_for(batch),
                self._pass_context(last),
            ):
                weighted, loss = self._engine(batch, samples, weight, function)
                self.mesh.world.tick()
                unused = self._unused(weighted)
                self._backward(weighted, unused, last)
        except RuntimeError as error:
            if self._sharded or "ready only once" in str(error):
                error.add_note(_SHARDED_HINT if self._sharded else _REENTRANT_HINT)
            raise
        if last:
            self.objective.copies.drop()
        return loss, unused

    def call(self, function: Callable[[Any, int], Result], batch: Any, samples: int) -> Result:
        with masks_restored(self.objective.model), self._lengths.choosing_for(batch):
            return call_inside(self._engine, function, batch, samples)

    def write(self, function: Callable[[Sampler], Result]) -> Result:
        objective, mesh, memory = self.objective, self.mesh, agreed_free_memory(self.mesh)
        call: Any = partial(call_inside, objective)
        in_lockstep = mesh.ep.size > 1
        with ExitStack() as stack:
            if (gathering := self._all_weights()) is not None:
                if self._weight_bytes <= memory // 2:
                    stack.enter_context(gathering)
                    stack.enter_context(without_engine_hooks(objective))
                    memory -= self._weight_bytes
                else:  # each token's pass gathers the blocks in turn
                    call, in_lockstep = self.call, True
            objective.copies.make()
            stack.callback(objective.copies.drop)
            stack.enter_context(evaluating(objective.model))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            device, peers = mesh.world.device, Peers(mesh)
            sampler = ModelSampler(objective.model, device, objective.dtype, memory, peers, in_lockstep)

            def until_all_are_done(*_: Any) -> Result:
                result = function(sampler)
                sampler.wait_for_peers()
                return result

            return call(until_all_are_done, None, 0)

    def failed_checks(self) -> Sum:
        return sum(check.failed_checks() for check in self._checks)

    def refuse(self) -> NoReturn:
        mine = [check.finding() for check in self._checks]
        findings = chain.from_iterable(self.mesh.in_step.gather(mine))
        raise UserError(next(filter(None, findings)))

    def commit(self) -> None:
        for shard in self.shards:
            shard.grad = None
        for check in self._checks:
            check.clear()
        self._publish()

    def refresh(self) -> None:
        self._publish()

    def _guard_against_writes(self, units: list[nn.Module], blind_to_units: bool = False) -> None:
        model, ranks = self.objective.model, self.mesh.in_step
        if self.objective.assumed.is_fixed:  # those are models whose code is known
            return
        guard = WriteGuard(model, units, blind_to_units) if self._sharded else ReplicaWriteGuard(model, ranks)
        self._checks.append(guard)
        self.objective.guard = guard.watching

    def _unused(self, loss: Tensor) -> set[str]:
        if self._always_unused is not None:
            return self._always_unused
        unused = _unreached(loss, self._leaves)
        if self.objective.assumed.is_fixed:
            self._always_unused = unused
        return unused

    def _all_weights(self) -> AbstractContextManager[Any] | None:
        """Inside, every weight is gathered. None for an engine whose weights always are."""
        return None

    def _pass_context(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    @abstractmethod
    def _backward(self, weighted: Tensor, unused: set[str], last: bool) -> None: ...

    @abstractmethod
    def _publish(self) -> None: ...


@torch.no_grad()
def call_inside(
    objective: Callable[..., Any], function: Callable[[Any, int], Result], batch: Any, samples: int
) -> Result:
    """The result goes round the engine that wraps `objective`, whose hooks would take it apart."""
    results: list[Result] = []

    def keep(batch: Any, samples: int) -> Loss:
        results.append(function(batch, samples))
        return Loss(torch.zeros(()), 0)

    objective(batch, samples, 0.0, keep)
    return results.pop()


def whole_shard(name: str, parameter: nn.Parameter) -> Shard:
    return Shard(name, parameter.shape, 0, parameter.data.view(-1), parameter.requires_grad)


def keep_aliased(shard: Shard, parameter: nn.Parameter) -> None:
    """A model that assigns to `parameter.data` would otherwise cut the parameter loose from its shard."""
    if parameter.data_ptr() != shard.weight.data_ptr():
        parameter.data = shard.weight.view(shard.shape).copy_(parameter.data)


def _unreached(loss: Tensor, leaves: dict[str, nn.Parameter]) -> set[str]:
    """The leaves that the loss does not depend on. Engines give these zeros, as they give some used ones."""
    if loss.grad_fn is None:
        raise UserError(
            "model.loss: a micro-batch's loss depends on no trainable parameter. "
            "Where there is nothing to learn, return the model's output times zero."
        )
    seen, pending, reached = set(), [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if not (inputs := node.next_functions):
            reached.add(id(getattr(node, "variable", None)))
        for child, _ in inputs:
            if child is not None and child not in seen:
                seen.add(child)
                pending.append(child)
    return {name for name, leaf in leaves.items() if id(leaf) not in reached}
