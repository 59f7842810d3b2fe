"""What DiLoCo adds to a rank's footprint."""

from dataclasses import replace

from shardtrain.config.plan import Plan
from shardtrain.sizing.footprint import Footprint
from shardtrain.sizing.model_size import FP32, ModelSize
from shardtrain.update.diloco import payload_bytes


def sync_payload(model: ModelSize, plan: Plan) -> int:
    """What one replica contributes to a sync."""
    shapes = (model.shapes[name] for name in model.options)
    return payload_bytes(shapes, plan.recipe.sync.compression_bits) if plan.replicas > 1 else 0


def with_outer_step(held: Footprint, model: ModelSize, plan: Plan) -> Footprint:
    sync, dims, replicas = plan.recipe.sync, plan.dims, plan.replicas
    if sync.name is None:
        return held
    ranks = plan.world_size // replicas
    shared = FP32 * model.trainable * (2 if sync.momentum else 1) // dims.replica
    # An owner has its tensors' residual and, unless it holds the whole model anyway, a copy of them.
    compressing = FP32 * model.trainable * min(2, dims.replica) // ranks if sync.compression_bits else 0
    on_host = shared + compressing if plan.recipe.backend.offload != "none" else shared * sync.offload
    copies = replicas - 1 if sync.compression_bits else 2 * (replicas - 1) / replicas  # gathered, or reduced
    return replace(
        held,
        optimizer_state=held.optimizer_state + shared + compressing,
        offloaded=held.offloaded + on_host,
        sent=held.sent + int(copies * sync_payload(model, plan) / ranks / sync.every),
    )
