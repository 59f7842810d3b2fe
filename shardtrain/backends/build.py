"""From a plan to a running engine."""

import ctypes
import platform

from shardtrain.backends.base import Backend
from shardtrain.backends.forward_only import WholeFrozenBackend, frozen_config
from shardtrain.backends.frozen_weights import as_held, load_host_embedding, with_exact_weights
from shardtrain.backends.objective import Objective
from shardtrain.backends.offload import HostShards
from shardtrain.config.batch import BatchSizes
from shardtrain.config.plan import Plan
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.distributed.mesh import Mesh
from shardtrain.distributed.world import World
from shardtrain.tasks.base import Task
from shardtrain.tasks.reference_model import Frozen
from shardtrain.weights.blueprint import Blueprint

LARGE_MODEL = 200_000_000  # parameters; below this, the page faults cost more than the memory is worth


def build_frozen_backend(plan: Plan, frozen: Frozen, world: World) -> Backend:
    config = frozen_config(plan.recipe.backend, frozen.role == "reference")
    frozen.is_sharded = config.gathers_weights
    frozen.engine = backend = _build(plan, config, frozen.blueprint, frozen, world)
    frozen.blueprint.forget_weights()
    return backend


def build_backend(plan: Plan, blueprint: Blueprint, task: Task, world: World) -> Backend:
    config = plan.recipe.backend
    backend = _build(plan, config, blueprint, task, world)
    zero_offloads_itself = bool(config.zero_stage)
    return HostShards(backend) if config.offload == "optimizer" and not zero_offloads_itself else backend


def _build(plan: Plan, config: BackendConfig, blueprint: Blueprint, task: Task, world: World) -> Backend:
    mesh = Mesh.of(world, plan.dims)
    blueprint.move_buffers(world.device)
    held = as_held(blueprint, task, plan.recipe.model, config, world.device)
    objective = Objective(task, config, world.device)
    if mesh.cp.size > 1:
        task.split_sequences(mesh.cp, mesh.tp.size)
    is_large = sum(shape.numel() for shape in blueprint.shapes.values()) > LARGE_MODEL
    if config.gathers_weights and world.device.type == "cpu" and is_large:
        _return_freed_tensors_to_the_system()
    backend = _start_engine(objective, held, mesh, config, plan.batch)
    load_host_embedding(objective)
    if task.is_trained:
        backend.shards = with_exact_weights(backend.shards, blueprint, mesh)
    blueprint.keep_attributes(objective)
    return backend


def _start_engine(
    objective: Objective, blueprint: Blueprint, mesh: Mesh, config: BackendConfig, batch: BatchSizes
) -> Backend:
    """Each engine takes a second or more to import, so only the chosen one is."""
    is_frozen = not objective.task.is_trained
    if is_frozen and not config.gathers_weights:
        return WholeFrozenBackend(objective, blueprint, mesh, config)
    match "fsdp" if is_frozen else config.name:  # also beside ZeRO-3, which needs something to train
        case "ddp":
            from shardtrain.backends.ddp import DDPBackend

            return DDPBackend(objective, blueprint, mesh)
        case "fsdp" if config.splits_weights:
            from shardtrain.backends.split_fsdp import SplitBackend

            return SplitBackend(objective, blueprint, mesh, config)
        case "fsdp":
            from shardtrain.backends.fsdp import FSDPBackend

            return FSDPBackend(objective, blueprint, mesh, config)
        case "deepspeed":
            from shardtrain.backends.deepspeed.engine import DeepSpeedBackend

            return DeepSpeedBackend(objective, blueprint, mesh, config, batch)
        case "auto":
            raise AssertionError("a layout must be chosen before its engine is started")


def _return_freed_tensors_to_the_system() -> None:
    """glibc keeps freed blocks of up to 32 MB, and gathered layers leave holes that outgrow the shards."""
    if platform.libc_ver()[0] == "glibc":
        m_mmap_threshold = -3
        ctypes.CDLL(None).mallopt(m_mmap_threshold, 2**20)
