"""From a plan to a running engine."""

import ctypes
import platform

import torch

from shardtrain.backends.base import Backend
from shardtrain.backends.objective import Objective
from shardtrain.backends.offload import HostShards
from shardtrain.config.plan import Plan
from shardtrain.distributed.mesh import Mesh
from shardtrain.distributed.world import World
from shardtrain.models.blueprint import Blueprint
from shardtrain.tasks.base import Task

LARGE_MODEL = 200_000_000  # parameters; below this, the page faults cost more than the memory is worth


def build_backend(plan: Plan, blueprint: Blueprint, task: Task, world: World) -> Backend:
    config = plan.recipe.backend
    mesh = Mesh.of(world, plan.dims)
    blueprint.move_buffers(world.device)
    objective = Objective(task, config, world.device)
    gathers_blocks = config.name == "fsdp" or plan.stage == 3
    if (
        gathers_blocks
        and world.device.type == "cpu"
        and sum(map(torch.numel, objective.parameters())) > LARGE_MODEL
    ):
        _return_freed_tensors_to_the_system()
    backend: Backend
    # Each engine takes a second or more to import, so only the chosen one is.
    if config.name == "ddp":
        from shardtrain.backends.ddp import DDPBackend

        backend = DDPBackend(objective, blueprint, mesh)
    elif config.name == "fsdp":
        from shardtrain.backends.fsdp import FSDPBackend

        backend = FSDPBackend(objective, blueprint, mesh, config)
    else:
        from shardtrain.backends.deepspeed import DeepSpeedBackend

        backend = DeepSpeedBackend(objective, blueprint, mesh, plan)
    zero_offloads_itself = bool(plan.stage)
    return HostShards(backend) if config.offload == "optimizer" and not zero_offloads_itself else backend


def _return_freed_tensors_to_the_system() -> None:
    """glibc keeps freed blocks of up to 32 MB, and gathered layers leave holes that outgrow the shards."""
    if platform.libc_ver()[0] == "glibc":
        m_mmap_threshold = -3
        ctypes.CDLL(None).mallopt(m_mmap_threshold, 2**20)
