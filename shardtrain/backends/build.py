"""From a plan to a running engine."""

from shardtrain.backends.base import Backend
from shardtrain.backends.objective import Objective
from shardtrain.backends.offload import HostShards
from shardtrain.config.plan import Plan
from shardtrain.distributed.world import Layout, World
from shardtrain.models.blueprint import Blueprint
from shardtrain.models.losses import LossFunction


def group_sizes(plan: Plan) -> tuple[int, int]:
    """How many ranks average their gradients, and how many of them hold one copy of the model."""
    replica = plan.world_size // plan.replicas
    is_sharded = plan.recipe.backend.name == "fsdp" or bool(plan.stage)
    return replica if plan.local_gradients else plan.world_size, replica if is_sharded else 1


def build_backend(plan: Plan, blueprint: Blueprint, loss: LossFunction, world: World) -> Backend:
    config = plan.recipe.backend
    layout = Layout.create(world, *group_sizes(plan))
    blueprint.move_buffers(world.device)
    objective = Objective(blueprint.module, loss, config, world.device)
    backend: Backend
    # Each engine takes a second or more to import, so only the chosen one is.
    if config.name == "ddp":
        from shardtrain.backends.ddp import DDPBackend

        backend = DDPBackend(objective, blueprint, layout)
    elif config.name == "fsdp":
        from shardtrain.backends.fsdp import FSDPBackend

        backend = FSDPBackend(objective, blueprint, layout, offload=config.offload == "all")
    else:
        from shardtrain.backends.deepspeed import DeepSpeedBackend

        backend = DeepSpeedBackend(objective, blueprint, layout, plan)
    zero_offloads_itself = bool(plan.stage)
    return HostShards(backend) if config.offload == "optimizer" and not zero_offloads_itself else backend
