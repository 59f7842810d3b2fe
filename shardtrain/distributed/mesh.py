"""This rank's place in the job's one `DeviceMesh`."""

from dataclasses import asdict

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from shardtrain.config.parallel_dims import ParallelDims
from shardtrain.distributed.world import Group, World


class Mesh:
    """A group for each of `ParallelDims`. With all three of size 2, rank 5's are 1 and 5 (`dp_outer`),
    5 and 7 (`dp_replicate`), and 4 and 5 (`dp_shard`)."""

    def __init__(self, world: World, dims: ParallelDims) -> None:
        self.world, self.dims = world, dims
        sizes = asdict(dims)
        self.devices = init_device_mesh(world.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        self.dp_outer, self.dp_replicate, self.dp_shard = map(self._group, sizes)

    @classmethod
    def of(cls, world: World, dims: ParallelDims) -> "Mesh":
        """All ranks must ask together. Groups are never freed, so a process's later runs share them."""
        if dims not in world.meshes:
            world.meshes[dims] = cls(world, dims)
        return world.meshes[dims]

    def sum_over_dp_(self, tensor: Tensor) -> Tensor:
        """Over the ranks that average their gradients."""
        return self.dp_replicate.sum_(self.dp_shard.sum_(tensor))

    def _group(self, name: str) -> Group:
        handle = self.devices.get_group(name)
        if dist.get_backend(handle) != "fake":  # with which a benchmark plays one rank of many
            handle.set_timeout(self.world.collective_timeout)  # a mesh gives its groups torch's default
        return Group(tuple(dist.get_process_group_ranks(handle)), handle.rank(), handle)
