"""Adding up the replicas' outer gradients in place, which is all that DiLoCo sends over the slow link."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from math import prod

import torch
from torch.nn.functional import pad

from shardtrain.distributed.mesh import Mesh
from shardtrain.distributed.shard import Shard
from shardtrain.optim.batching import pack
from shardtrain.optim.quantized_sum import QuantizedSum
from shardtrain.stopwatch import Stopwatch
from shardtrain.update.exchange import OwnerExchange
from shardtrain.update.local_optimizer import LocalOptimizer
from shardtrain.update.methods import Method, Shape
from shardtrain.update.schedule import UNSCHEDULED


def payload_bytes(shapes: Iterable[Shape], bits: int | None) -> int:
    """What one replica contributes to a sync."""
    return sum(QuantizedSum.payload_bytes(shape, bits) if bits else 4 * prod(shape) for shape in shapes)


class ExactSum:
    def __init__(self, shards: Sequence[Shard], mesh: Mesh, bucket_mb: float) -> None:
        self.optimizers: list[LocalOptimizer] = []
        self._mesh = mesh
        held = (shard.weight for shard in shards if len(shard.weight))
        self._buckets = list(pack(held, len, int(bucket_mb * 1e6) // 4))

    def add_up(self, stopwatch: Stopwatch) -> None:
        equal = self._mesh.dp_replicate
        for tensors in self._buckets if self._mesh.dp_outer.size > 1 else ():
            flat = torch.cat(tensors)
            if equal.size == 1:
                total = self._mesh.dp_outer.sum_(flat)
            else:  # ranks with the same values send a part each
                part = pad(flat, (0, -len(flat) % equal.size)).view(equal.size, -1)[equal.index]
                total = equal.concatenate(self._mesh.dp_outer.sum_(part))[: len(flat)]
            torch._foreach_copy_(tensors, total.split([len(tensor) for tensor in tensors]))


class CompressedSum:
    """Owners compress whole tensors, so that the result does not depend on where the shards are cut."""

    def __init__(self, shards: Sequence[Shard], mesh: Mesh, bucket_mb: float, bits: int) -> None:
        create = partial(QuantizedSum, bits=bits, replicas=mesh.dp_outer)
        method = Method("QuantizedSum", "tensors", create, {}, QuantizedSum.state_elements)
        in_place = [replace(shard, grad=shard.weight) for shard in shards]
        self._exchange = OwnerExchange(in_place, {s.name: {} for s in shards}, method, mesh, bucket_mb)
        self.optimizers = self._exchange.optimizers

    def add_up(self, stopwatch: Stopwatch) -> None:
        self._exchange.step(set(), UNSCHEDULED, stopwatch)
