"""DiLoCo (Douillard et al. 2023, arXiv 2311.08105): the shared weights, and the step that moves them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from math import prod

import torch
from torch.nn.functional import pad

from shardtrain.config.schema.sync import SyncConfig
from shardtrain.distributed.mesh import Mesh
from shardtrain.distributed.shard import Shard
from shardtrain.optim.base import pack
from shardtrain.optim.quantized_sum import QuantizedSum
from shardtrain.stopwatch import Stopwatch
from shardtrain.update.agreement import Agreement
from shardtrain.update.exchange import OwnerExchange
from shardtrain.update.local_optimizer import LocalOptimizer
from shardtrain.update.methods import Method, Shape
from shardtrain.update.schedule import UNSCHEDULED


def payload_bytes(shapes: Iterable[Shape], bits: int | None) -> int:
    """What one replica contributes to a sync."""
    return sum(QuantizedSum.payload_bytes(shape, bits) if bits else 4 * prod(shape) for shape in shapes)


class DiLoCo(Agreement):
    """`own`, `shared` and `momentum` have the same ranges: this rank's trainable shards."""

    def __init__(self, shards: Sequence[Shard], config: SyncConfig, mesh: Mesh, bucket_mb: float) -> None:
        self._config, self._mesh, bits = config, mesh, config.compression_bits
        self.own = [shard for shard in shards if shard.trainable]
        self.shared = [self._beside(shard) for shard in self.own]
        self.momentum = [self._beside(shard) for shard in self.own] if config.momentum else []
        for own, shared in zip(self.own, self.shared, strict=True):
            shared.weight.copy_(own.weight)
        self.is_synced = True  # whether no step has been taken since the last sync
        self._bucket_mb, self._exchange = bucket_mb, None
        if bits:  # owners compress whole tensors, so the result does not depend on where the shards are cut
            create = partial(QuantizedSum, bits=bits, replicas=mesh.dp_outer)
            method = Method("QuantizedSum", "tensors", create, {}, QuantizedSum.state_elements)
            in_place = [replace(shard, grad=shard.weight) for shard in self.own]
            self._exchange = OwnerExchange(in_place, {s.name: {} for s in self.own}, method, mesh, bucket_mb)
        self.compressors = self._exchange.optimizers if self._exchange else []
        self._payload = payload_bytes((shard.shape for shard in self.own), bits)

    def shared_shards(self, shards: list[Shard]) -> list[Shard]:
        shared = {shard.name: shard for shard in self.shared}
        return [shared.get(shard.name, shard) for shard in shards]

    def bytes_sent(self, optimizers: Sequence[LocalOptimizer], skipped: bool) -> int:
        return self._payload if self.is_synced and self._mesh.dp_outer.size > 1 else 0

    def replica_is_finite(self) -> bool:
        """All of its ranks must ask. A model may forbid something with a weight of -inf, which stays."""
        plainly = torch.stack([shard.weight.isfinite().all() for shard in self.own]).tolist()
        is_finite = all(
            is_plain or (own.weight.isfinite() | (own.weight == shared.weight.to(own.weight.device))).all()
            for is_plain, own, shared in zip(plainly, self.own, self.shared, strict=True)
        )
        return not self._mesh.in_step.sum_(torch.tensor(int(not is_finite)))

    def sync(self, counted: Sequence[bool], stopwatch: Stopwatch) -> None:
        """The outer step, from the replicas that are `counted`. All then hold the new shared weights.

        A replica's weights are about to be replaced, so their memory holds the outer gradient meanwhile.
        """
        for own, shared in zip(self.own, self.shared, strict=True):
            if counted[self._mesh.dp_outer.index]:
                before = shared.weight.to(own.weight.device)
                own.weight.copy_(torch.where(own.weight == before, 0, before - own.weight))
            else:
                own.weight.zero_()
        if self._exchange:
            self._exchange.step(set(), UNSCHEDULED, stopwatch)
        elif self._mesh.dp_outer.size > 1:
            self._add_up_exactly()
        for index, (own, shared) in enumerate(zip(self.own, self.shared, strict=True)):
            direction = own.weight.div_(sum(counted)).to(shared.weight.device)
            if decay := self._config.momentum:
                direction.add_(self.momentum[index].weight.mul_(decay).add_(direction), alpha=decay)
            own.weight.copy_(shared.weight.sub_(direction, alpha=self._config.lr))
        self.is_synced = True

    def _add_up_exactly(self) -> None:
        outer, equal = self._mesh.dp_outer, self._mesh.dp_replicate
        held = (shard.weight for shard in self.own if len(shard.weight))
        for tensors in pack(held, lambda weight: weight.nbytes, self._bucket_mb * 1e6):
            flat = torch.cat(tensors)
            if equal.size == 1:
                total = outer.sum_(flat)
            else:  # ranks with the same values send a part each
                part = pad(flat, (0, -len(flat) % equal.size)).view(equal.size, -1)[equal.index]
                total = equal.concatenate(outer.sum_(part))[: len(flat)]
            torch._foreach_copy_(tensors, total.split([len(tensor) for tensor in tensors]))

    def _beside(self, shard: Shard) -> Shard:
        device = "cpu" if self._config.offload else shard.weight.device
        return replace(shard, weight=torch.zeros_like(shard.weight, device=device))
