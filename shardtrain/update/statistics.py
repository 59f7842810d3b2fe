"""What is added up from the shards: each step's statistics, in one all-reduce, and each layer's norms."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from shardtrain.distributed.device import pinned
from shardtrain.distributed.mesh import Mesh
from shardtrain.distributed.shard import Shard
from shardtrain.distributed.world import Group, World
from shardtrain.metric_names import LAYER_NORMS
from shardtrain.stopwatch import Stopwatch
from shardtrain.tasks.base import Sum


@dataclass
class Tally:
    """What one rank's passes added up to."""

    total: Sum = 0.0
    count: Sum = 0.0
    metrics: dict[str, tuple[Sum, Sum]] = field(default_factory=dict)
    agreed_names: list[str] = field(default_factory=list)  # of metrics: the same on every rank, and it grows
    samples: int = 0
    tokens: int = 0
    unused: set[str] = field(default_factory=set)  # parameters that none of the passes reached
    wants_stop: bool = False
    failed_checks: Sum = 0.0  # the backend's: it adds up to 0 over the ranks if the gradients can be trusted

    def add(self, total: Sum, count: Sum, metrics: Mapping[str, tuple[Sum, Sum]], samples: int) -> None:
        """A pass with no samples adds nothing."""
        for name, (more, counted) in metrics.items() if samples else ():
            so_far, counted_so_far = self.metrics.get(name, (0.0, 0.0))
            self.metrics[name] = so_far + more, counted_so_far + counted
        if samples and self.samples:
            self.total, self.count = self.total + total, self.count + count
        elif samples:
            self.total, self.count = total, count
        self.samples += samples

    def counted_once(self, mesh: Mesh) -> "Tally":
        """Without the sums, if another rank reports the same samples."""
        if mesh.counts_samples:
            return self
        return replace(self, total=0.0, count=0.0, metrics={}, samples=0, tokens=0)

    def metric_sums(self) -> list[Sum]:
        """As many numbers on every rank: how many of its names are new, then the sums of the agreed ones."""
        pairs = (self.metrics.get(name, (0.0, 0.0)) for name in self.agreed_names)
        return [len(self.metrics.keys() - set(self.agreed_names)), *chain.from_iterable(pairs)]

    def metric_pairs(self, sums: list[float], world: World, ranks: Group) -> dict[str, tuple[float, float]]:
        """From the ranks' `metric_sums`, added up. A name that is new costs two more collectives, once."""
        if sums[0]:
            met = ranks.gather(list(self.metrics))
            self.agreed_names[:] = dict.fromkeys(chain(self.agreed_names, *met))
            sums = sum_over_ranks(self.metric_sums(), world, ranks=ranks)
        pairs = zip(self.agreed_names, sums[1::2], sums[2::2], strict=True)
        return {name: (total, count) for name, total, count in pairs if count}

    def metric_means(self, sums: list[float], world: World) -> dict[str, float]:
        return means(self.metric_pairs(sums, world, world.everyone))


def means(pairs: Mapping[str, tuple[float, float]]) -> dict[str, float]:
    return {name: total / count for name, (total, count) in pairs.items()}


@dataclass(frozen=True)
class Statistics:
    """The tallies of `mesh.in_step`. The lists have an entry for each replica that keeps its own gradient."""

    own: int  # the entry of this rank's replica
    totals: list[float]
    counts: list[float]
    squares: list[float]  # of the gradient as the engine left it, which is still scaled
    metrics: dict[str, tuple[float, float]]  # each one's total and count
    samples: int
    tokens: int
    idle: set[str]  # parameters that no rank used
    stop: bool
    check_failed: bool


def reduce_statistics(shards: list[Shard], tally: Tally, mesh: Mesh, stopwatch: Stopwatch) -> Statistics:
    world, in_step, tally = mesh.world, mesh.in_step, tally.counted_once(mesh)
    own, replicas = (0, 1) if mesh.dims.independent else (mesh.dp_outer.index, mesh.dp_outer.size)
    # Ranks that hold the same shards have equal gradients, so they share the work and each counts once.
    mine = shards[mesh.dp_replicate.index :: mesh.dp_replicate.size]
    square = squared_norms(grads).sum() if (grads := [s.grad for s in mine if s.grad is not None]) else 0.0
    metric_sums = tally.metric_sums()
    values: list[Sum] = [0.0] * (3 * replicas)
    values[own::replicas] = tally.total, tally.count, square
    values += tally.samples, tally.tokens, tally.wants_stop, tally.failed_checks, *metric_sums
    # A function that runs its own backward pass hides parameters from the graph, but not their gradients.
    values += (shard.name in tally.unused and (shard.grad is None or ~shard.grad.any()) for shard in shards)

    sums = iter(sum_over_ranks(values, world, stopwatch, in_step))
    totals, counts, squares, (samples, tokens, stops, failed_checks), metrics = (
        list(islice(sums, length)) for length in (replicas, replicas, replicas, 4, len(metric_sums))
    )
    all_ranks = in_step.size
    idle = {shard.name for shard, ranks in zip(shards, sums, strict=True) if ranks == all_ranks}
    return Statistics(
        own,
        totals,
        counts,
        squares,
        tally.metric_pairs(metrics, world, in_step),
        int(samples),
        int(tokens),
        idle,
        stops > 0,
        failed_checks != 0,
    )


def sum_over_ranks(
    values: list[Sum], world: World, stopwatch: Stopwatch | None = None, ranks: Group | None = None
) -> list[float]:
    """A step's only wait for the device. `ranks`: by default, all."""
    ranks = ranks or world.everyone
    is_cuda = world.device.type == "cuda"
    on_gpu = {i: v for i, v in enumerate(values) if isinstance(v, Tensor) and v.is_cuda} if is_cuda else {}
    numbers = [0.0 if index in on_gpu else float(value) for index, value in enumerate(values)]
    sums = None
    if on_gpu or ranks.size > 1:
        sums = pinned(torch.tensor(numbers, dtype=torch.float64), world.device)
        sums = sums.to(world.device, non_blocking=True)
        for index, value in on_gpu.items():
            sums[index].copy_(value.reshape(()))
        ranks.sum_(sums)
    if stopwatch is not None:
        stopwatch.lap("passes", awaited=sums is not None)
    return numbers if sums is None else sums.tolist()


class LayerNorms:
    """`logging.norms_every`: the norm of each layer's weights, gradient and update.

    The figures travel to the host behind the step's back, and are read once a later wait has passed.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._unread: deque[tuple[int, list[str], Tensor, Any]] = deque()

    @contextmanager
    def measuring(self, step: int, shards: Sequence[Shard], correction: float) -> Iterator[None]:
        """Around the update. `correction` makes the shards' gradients those of the step's mean loss."""
        mesh = self._mesh
        if mesh.dp_replicate.index or mesh.dp_outer.index:  # the first copy of the model is enough
            yield
            return
        weights = [shard.weight for shard in shards]
        grads = squared_norms([shard.weight[:0] if shard.grad is None else shard.grad for shard in shards])
        before = [weight.clone() for weight in weights]
        yield
        torch._foreach_sub_(before, weights)
        squares = mesh.replica.sum_(
            torch.stack([squared_norms(weights), grads * correction**2, squared_norms(before)])
        )
        if not mesh.world.is_first:
            return
        copied = None
        if squares.is_cuda:
            device, host = squares.device, torch.empty(squares.shape, dtype=squares.dtype, pin_memory=True)
            squares = host.copy_(squares, non_blocking=True)
            copied = torch.cuda.current_stream(device).record_event()
        self._unread.append((step, [shard.name for shard in shards], squares, copied))

    def have_arrived(self) -> bool:
        """Whether there are figures, which can all be read without a wait."""
        return bool(self._unread) and ((copied := self._unread[-1][-1]) is None or copied.query())

    def lines(self, last_step: float) -> Iterator[dict[str, Any]]:
        """For the log, of the steps up to this one. Each is given once."""
        while self._unread and self._unread[0][0] <= last_step:
            step, names, squares, copied = self._unread.popleft()
            if copied is not None and not copied.query():
                copied.synchronize()
            sums: dict[str, float] = {}
            for kind, row in zip(LAYER_NORMS, squares.tolist(), strict=True):
                for name, square in zip(names, row, strict=True):
                    key = f"{kind}/{_layer_of(name)}"
                    sums[key] = sums.get(key, 0.0) + square
            yield {"step": step} | {key: math.sqrt(square) for key, square in sums.items()}


def _layer_of(parameter: str) -> str:
    """A weight and its bias are one layer. Any other parameter is one of its own."""
    module, _, last = parameter.rpartition(".")
    return module if module and last in ("weight", "bias") else parameter


def squared_norms(flats: list[Tensor]) -> Tensor:
    if flats[0].is_cpu:  # `dot` is several times as fast as `norm` there, and loses less on long vectors
        return torch.stack(list(map(torch.dot, flats, flats))).double()
    return torch.stack(torch._foreach_norm(flats)).double().square()
