"""The one collective of a step that is ours: loss, count, norm, unused parameters and the stop flag."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from shardtrain.distributed.shard import Shard
from shardtrain.distributed.world import Layout


@dataclass
class Tally:
    """What one rank's passes of a step added up to."""

    total: Tensor | float = 0.0
    count: Tensor | float = 0.0
    samples: int = 0
    tokens: int = 0
    unused: set[str] = field(default_factory=set)  # parameters that none of the passes reached
    wants_stop: bool = False


@dataclass(frozen=True)
class Census:
    """The tallies of all ranks. The lists have an entry for each team."""

    totals: list[float]
    counts: list[float]
    squares: list[float]  # of the gradient as the engine left it, which is still scaled
    samples: int
    tokens: int
    idle: set[str]  # parameters that no rank used
    stop: bool


def take_census(shards: list[Shard], tally: Tally, layout: Layout) -> Census:
    world, teams = layout.world, layout.peers.size
    sums = torch.zeros(3 * teams + 3 + len(shards), dtype=torch.float64, device=world.device)
    totals, counts, squares, flags, idle = sums.split([teams, teams, teams, 3, len(shards)])
    team = layout.peers.index
    totals[team], counts[team] = tally.total, tally.count
    flags[0], flags[1], flags[2] = tally.samples, tally.tokens, tally.wants_stop
    # Mirrors hold equal gradients, so they share the work and each element counts once.
    mine = shards[layout.mirrors.index :: layout.mirrors.size]
    if grads := [shard.grad for shard in mine if shard.grad is not None]:
        squares[team] = _sum_of_squares(grads)
    for index, shard in enumerate(shards if tally.unused else []):
        if shard.name in tally.unused:
            # A function that runs its own backward pass hides parameters from the graph, but not this.
            idle[index] = True if shard.grad is None else ~shard.grad.any()

    values = world.everyone.sum_(sums).tolist()  # the step's only wait for the device
    samples, tokens, stops, *idle_ranks = values[3 * teams :]
    return Census(
        totals=values[:teams],
        counts=values[teams : 2 * teams],
        squares=values[2 * teams : 3 * teams],
        samples=int(samples),
        tokens=int(tokens),
        idle={shard.name for shard, ranks in zip(shards, idle_ranks, strict=True) if ranks == world.size},
        stop=stops > 0,
    )


def _sum_of_squares(grads: list[Tensor]) -> Tensor:
    if grads[0].is_cpu:  # `dot` is several times as fast as `norm` there, and loses less on long vectors
        return torch.stack([torch.dot(grad, grad) for grad in grads]).sum(dtype=torch.float64)
    return torch.stack(torch._foreach_norm(grads)).double().square().sum()
