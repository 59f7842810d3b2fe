"""The owner exchange: it shows whole tensors to an optimizer, however the engine has cut them.

Every chunk has one owner among the ranks that average their gradients. A step goes through the owners'
buckets in rounds:

    collect   an all-to-all within a replica brings every owner the gradients of its bucket
    step      the owner's optimizer updates the whole tensors
    return    a second all-to-all takes the new weights back to the ranges that they came from

While one round is stepped, the next is on its way in and the last on its way out. Replicas have then stepped
only their own owners' chunks, and finish by sharing those along `dp_replicate`: two collectives for each
bucket of weights, however many replicas there are.

Experts that are spread over the ranks need no owner. Each rank steps those that it holds, in a last round.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist

from shardtrain.distributed.mesh import Mesh
from shardtrain.distributed.shard import Range, Shard
from shardtrain.distributed.world import Group
from shardtrain.optim.base import is_stack
from shardtrain.stopwatch import Stopwatch
from shardtrain.update.groups import Options
from shardtrain.update.local_optimizer import LocalOptimizer
from shardtrain.update.methods import Method
from shardtrain.update.routes import (
    Buckets,
    Chunk,
    assign_buckets,
    cut_chunks,
    held_ranges,
    ranges_for_owners,
    replica_routes,
    shard_routes,
    share_matrices,
)
from shardtrain.update.schedule import Rates
from shardtrain.update.transfers import LocalBucket, ReplicatedBucket, ShardedBucket, Wait


class OwnerExchange:
    def __init__(
        self,
        shards: list[Shard],
        options: dict[str, Options],
        method: Method,
        mesh: Mesh,
        bucket_mb: float,
    ) -> None:
        within, dp_replicate = mesh.replica, mesh.dp_replicate
        by_name = {shard.name: shard for shard in shards if shard.name in options}
        ranges = {name: shard.range for name, shard in by_name.items()}
        shapes = {name: shard.shape for name, shard in by_name.items()}
        at_home = _stacks_at_home(by_name, options, method, within) if mesh.dims.ep > 1 else []
        chunks = cut_chunks(shapes, {k: own for k, own in options.items() if k not in at_home}, method)
        ranks, homes = dp_replicate.size * within.size, _find_homes(chunks, ranges, within)
        everyone = assign_buckets(chunks, method, ranks, bucket_mb, homes)
        replicas = [everyone[first : first + within.size] for first in range(0, ranks, within.size)]

        owners = replicas[dp_replicate.index]
        self._buckets = [
            ShardedBucket(route, by_name, within) if within.size > 1 else LocalBucket(route.chunks, by_name)
            for route in shard_routes(owners, within.index, ranges, _tell_owners(owners, ranges, within))
        ]
        experts = share_matrices([ranges[name] for name in at_home], shapes, dp_replicate.size)
        if own := experts[dp_replicate.index]:
            self._buckets.append(LocalBucket(own, by_name))
        # An optimizer for each bucket: one that counts its calls must be called once a step.
        self._optimizers = [
            LocalOptimizer(method, bucket.owned, options) if bucket.chunks else None
            for bucket in self._buckets
        ]
        self.optimizers = [optimizer for optimizer in self._optimizers if optimizer is not None]

        self._replicated: list[ReplicatedBucket] = []
        if dp_replicate.size > 1:
            stepped = [
                held_ranges(chain(*chain(*of_replica), its_experts), ranges)
                for of_replica, its_experts in zip(replicas, experts, strict=True)
            ]
            routes = replica_routes(stepped, dp_replicate.index, limit=max(1, int(bucket_mb * 1e6) // 4))
            self._replicated = [ReplicatedBucket(route, by_name, dp_replicate) for route in routes]

    def reload_weights(self) -> None:
        """After something else has written to the shards, of which the owners keep copies."""
        for bucket in self._buckets:
            bucket.reload_weights()

    def step(self, idle: set[str], rates: Rates, stopwatch: Stopwatch) -> None:
        """`idle` parameters travel too, which keeps the routes fixed, but the optimizer sees no gradient."""
        _overlap(self._rounds(idle, rates, stopwatch))
        self._share_weights()
        stopwatch.lap("exchange")

    def publish_weights(self) -> None:
        """After the optimizers have changed their weights outside a step."""
        _overlap(bucket.return_weights() for bucket in self._buckets)
        self._share_weights()

    def _rounds(self, idle: set[str], rates: Rates, stopwatch: Stopwatch) -> Iterator[Wait]:
        """Each leaves its weights on their way out."""
        collecting = (bucket.collect_gradients() for bucket in self._buckets)
        arriving: Any = next(collecting, None)
        for bucket, optimizer in zip(self._buckets, self._optimizers, strict=True):
            grads, arriving = arriving(), next(collecting, None)
            stopwatch.lap("exchange")
            if optimizer:  # an owner with fewer buckets sits out some rounds
                used = [None if c.name in idle else g for c, g in zip(bucket.chunks, grads, strict=True)]
                optimizer.step(used, rates)
            stopwatch.lap("optimizer")
            yield bucket.return_weights()

    def _share_weights(self) -> None:
        _overlap(replicated.share_weights() for replicated in self._replicated)


def _stacks_at_home(
    shards: Mapping[str, Shard], options: Mapping[str, Options], method: Method, within: Group
) -> list[str]:
    """The stacks of which every rank holds whole matrices."""
    stacks = [
        shard
        for name, shard in shards.items()
        if method.knows_stacks and is_stack(shard.shape, method.options | options[name])
    ]
    cuts_a_matrix = torch.tensor([int(s.start % s.shape[1:].numel() > 0) for s in stacks], device="cpu")
    if stacks:
        within.sum_(cuts_a_matrix)
    return [shard.name for shard, cuts in zip(stacks, cuts_a_matrix.tolist(), strict=True) if not cuts]


def _find_homes(chunks: list[Chunk], ranges: Mapping[str, Range], within: Group) -> dict[Chunk, int]:
    """The rank that holds all of a chunk, where one does. Under ZeRO 1 and 2, most chunks have one."""
    if within.size == 1 or not chunks:
        return {}
    is_whole = (chunk.overlap(ranges[chunk.name]).length == chunk.length > 0 for chunk in chunks)
    homes = torch.tensor([within.index if whole else -1 for whole in is_whole], device="cpu")
    dist.all_reduce(homes, dist.ReduceOp.MAX, within.handle)
    return {chunk: home for chunk, home in zip(chunks, homes.tolist(), strict=True) if home >= 0}


def _tell_owners(owners: Sequence[Buckets], ranges: Mapping[str, Range], within: Group) -> list[list[Range]]:
    """Returns what each rank told this one. Gathering all ranges everywhere would cost ranks × parameters."""
    messages = ranges_for_owners(owners, ranges)
    if within.size == 1:
        return messages
    sizes = [len(message) for message in messages]
    mine = sizes[within.index]
    outgoing = torch.tensor([(each.start, each.stop) for each in chain(*messages)], device="cpu")
    told = within.all_to_all(outgoing, sizes, [mine] * within.size).view(within.size, mine, 2)
    names = [each.name for each in messages[within.index]]
    return [[Range(name, *ends) for name, ends in zip(names, row, strict=True)] for row in told.tolist()]


def _overlap(transfers: Iterator[Wait]) -> None:
    """Waits for each transfer once the next has started."""
    last: Wait | None = None
    for started in chain(transfers, [None]):
        if last is not None:
            last()
        last = started
