"""Splitting a weightless model as its first rank would, with no other rank there."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardtrain.backends.objective import Objective
from shardtrain.config.parallel_dims import ParallelDims
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.distributed.collectives import exchanged
from shardtrain.distributed.world import Group
from shardtrain.parallel.expert_parallel import Dispatcher
from shardtrain.parallel.plan import plan_split, plan_what_can_be_split
from shardtrain.parallel.tensor_parallel import split_layers
from shardtrain.weights.blueprint import assign


@dataclass(frozen=True)
class SplitSizes:
    """What tensor and expert parallelism change for a rank, in elements."""

    fetched: int  # of the parameters that it computes with, what FSDP brings from other ranks
    copies: int  # that it keeps beyond its share of the model
    trainable_copies: int
    spread: frozenset[str]  # stacks of experts, which a matrix optimizer steps where they are

    @property
    def frozen_copies(self) -> int:
        return self.copies - self.trainable_copies


class _Part(NamedTuple):
    whole: int
    computed: int  # the elements that a rank computes with
    is_expert: bool
    is_columns: bool
    is_trainable: bool


@dataclass(frozen=True)
class SplitWeights:
    """A rank's part of each parameter, before FSDP shards it."""

    parts: list[_Part]
    spread: frozenset[str]

    def sharded(self, dims: ParallelDims) -> SplitSizes:
        fetched = copies = trainable_copies = 0
        for part in self.parts:
            held = part.computed // (dims.replica // dims.ep if part.is_expert else dims.dp_shard)
            # Columns are no range of the elements, so a rank has its range beside them.
            extra = held if part.is_columns else max(0, held - part.whole // dims.replica)
            fetched += part.computed - held
            copies, trainable_copies = copies + extra, trainable_copies + extra * part.is_trainable
        return SplitSizes(fetched, copies, trainable_copies, self.spread)


@dataclass
class Traffic:
    """Bytes of activations and their gradients that the rank has sent."""

    sent: float = 0


@dataclass(frozen=True)
class _Absent(Group):
    """A group whose collectives return at once."""

    traffic: Traffic = field(default_factory=Traffic, compare=False)

    def sum_(self, tensor: Tensor) -> Tensor:
        self._note(2 * tensor.nbytes)
        return tensor

    def all_to_all(self, rows: Tensor, sent: object = None, received: object = None) -> Tensor:
        self._note(rows.nbytes)
        return rows.clone(memory_format=torch.contiguous_format)

    def _note(self, size: int) -> None:
        self.traffic.sent += size * (self.size - 1) / self.size


class _EvenDispatcher(Dispatcher):
    """As many tokens arrive as leave. The real one must read their number from a tensor."""

    def _mix(self, hidden_ND: Tensor, choices_NK: Tensor, weights_NK: Tensor) -> Tensor:
        if self._ep.size == 1:
            return self._run_here(hidden_ND, choices_NK, weights_NK)
        rows = exchanged(hidden_ND.repeat_interleave(choices_NK.shape[1], 0), self._ep)
        rows = self._run_here(rows, choices_NK.reshape(-1, 1), rows.new_ones(len(rows), 1))
        rows_NKD = exchanged(rows, self._ep).clone().unflatten(0, choices_NK.shape)
        return (rows_NKD * weights_NK[..., None]).sum(1).to(hidden_ND.dtype)


def split_alone(
    objective: Objective, config: BackendConfig, dims: ParallelDims, traffic: Traffic
) -> SplitWeights | None:
    """Splits the model in place. It refuses what a run would. None if the weights stay whole."""
    nobody: Any = dist.GroupMember.NON_GROUP_MEMBER
    tp, cp, ep = (_Absent(tuple(range(size)), 0, nobody, traffic) for size in (dims.tp, dims.cp, dims.ep))
    if cp.size > 1:
        objective.task.split_sequences(cp, tp.size)
    if not config.splits_weights:
        return None
    plan = (plan_split if objective.task.is_trained else plan_what_can_be_split)(objective.model, config)
    split_layers(plan.layers.values(), tp)
    mesh: Any = SimpleNamespace(tp=tp, ep=ep)
    for experts in plan.experts.values():
        _EvenDispatcher(experts, mesh)

    among_experts = {parameter for experts in plan.experts.values() for parameter in experts.parameters()}
    parts = []
    for name, parameter in objective.model.named_parameters():
        whole, is_expert = parameter.numel(), parameter in among_experts
        if cut := plan.cuts.get(name):
            assign(parameter, parameter.new_empty(cut.shape(parameter.shape, 0)))
        parts.append(
            _Part(whole, parameter.numel(), is_expert, bool(cut and cut.columns), parameter.requires_grad)
        )
    return SplitWeights(parts, frozenset(name for name, cut in plan.cuts.items() if cut.along == "ep"))


@contextmanager
def without_other_ranks() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*does not belong to the given group")
        yield
