"""This rank's place in the job's one `DeviceMesh`."""

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardtrain.config.parallel_dims import ParallelDims
from shardtrain.distributed.world import Group, World


class Mesh:
    """A group for each of `ParallelDims`. With the first three of size 2, rank 5's are 1 and 5 (`dp_outer`),
    5 and 7 (`dp_replicate`), and 4 and 5 (`dp_shard`).

    `replica` is `dp_shard` × `tp`, which holds each element once. `expert_shard` is what `ep` leaves of
    `replica`: the ranks that have the same experts. `in_step` is all that a collective in a step may wait
    for: every rank, or one replica's where they are `independent`.
    """

    def __init__(self, world: World, dims: ParallelDims) -> None:
        self.world, self.dims = world, dims
        outer = {"dp_outer": dims.dp_outer, "dp_replicate": dims.dp_replicate}
        self.devices = self.expert_devices = self._view(**outer, dp_shard=dims.dp_shard, tp=dims.tp)
        self.dp_outer, self.dp_replicate, self.dp_shard, self.tp = (
            self._group(self.devices, name) for name in (*outer, "dp_shard", "tp")
        )
        self.replica, self.expert_shard, self.cp, self.ep = self.dp_shard, self.dp_shard, self.tp, self.tp
        if dims.tp > 1:
            self.replica = self._group(self._view(**outer, replica=dims.replica), "replica")
        if dims.tp > 1 or dims.cp > 1:  # otherwise `tp`, this rank alone, stands in
            by_sequence = self._view(data=world.size // dims.ranks_per_sample, cp=dims.cp, tp=dims.tp)
            self.cp = self._group(by_sequence, "cp")
        if dims.tp > 1 or dims.ep > 1:
            inner = {"expert_shard": dims.replica // dims.ep, "ep": dims.ep}
            self.expert_devices = self._view(**outer, **inner)
            self.expert_shard, self.ep = (self._group(self.expert_devices, name) for name in inner)
        self.in_step = world.everyone
        if dims.independent and dims.dp_outer > 1:
            by_replica = self._view(dp_outer=dims.dp_outer, in_step=world.size // dims.dp_outer)
            self.in_step = self._group(by_replica, "in_step")

    @classmethod
    def of(cls, world: World, dims: ParallelDims) -> "Mesh":
        """All ranks must ask together. Groups are never freed, so a process's later runs share them."""
        if dims not in world.meshes:
            world.meshes[dims] = cls(world, dims)
        return world.meshes[dims]

    @property
    def counts_samples(self) -> bool:
        """Ranks that share samples each come to their whole loss, and the first of them reports it."""
        return self.world.rank % self.dims.ranks_per_sample == 0

    def sum_over_dp_(self, tensor: Tensor) -> Tensor:
        """Over the ranks that average their gradients."""
        return self.dp_replicate.sum_(self.dp_shard.sum_(tensor))

    def _view(self, **sizes: int) -> DeviceMesh:
        return init_device_mesh(self.world.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    def _group(self, devices: DeviceMesh, name: str) -> Group:
        handle = devices.get_group(name)
        if dist.get_backend(handle) != "fake":  # with which a benchmark plays one rank of many
            handle.set_timeout(self.world.collective_timeout)  # a mesh gives its groups torch's default
        return Group(tuple(dist.get_process_group_ranks(handle)), handle.rank(), handle)
