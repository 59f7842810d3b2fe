"""The bytes that a rank sends in a step."""

from math import prod

from shardtrain.config.parallel_dims import ParallelDims
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.optim import DeMo
from shardtrain.sizing.model_size import FP32, ModelSize


def bytes_sent(model: ModelSize, backend: BackendConfig, dims: ParallelDims, passes: int) -> int:
    """With ring collectives: a rank sends (n - 1) / n of a tensor to gather or scatter it, and twice that
    to all-reduce it."""
    dp_shard, replicas = dims.replica, dims.dp_replicate
    along_shards, along_replicas = (dp_shard - 1) / dp_shard, (replicas - 1) / replicas
    held = model.trainable / dp_shard
    sent = _fetched(model, dims) / model.elements * _gathered_and_scattered(model, backend, passes)
    sent += 2 * FP32 * model.parts.trainable_copies if model.parts else 0  # gradients there, weights back
    sent += 2 * along_replicas * sum_width(backend) * held
    if model.method.needs != "elements":  # to the owners and back, and then to the other replicas
        sent += FP32 * (2 * along_shards * held / replicas + along_replicas * held * (1 + 1 / replicas))
    return int(sent + demo_payload(model, dims) * (dims.dp_outer - 1) / (dims.dp * dims.tp))


def _fetched(model: ModelSize, dims: ParallelDims) -> float:
    """The elements that a rank computes with and does not hold. Until a split is planned, it is a guess."""
    if model.parts:
        return model.parts.fetched
    computed = (model.elements - model.stacked) / dims.tp + model.stacked / dims.ep
    return computed - model.elements / dims.replica


def _gathered_and_scattered(model: ModelSize, backend: BackendConfig, passes: int) -> int:
    """Bytes in a step, among the ranks that hold one copy of the model."""
    gradients = sum_width(backend) * model.trainable
    if backend.name == "fsdp":
        gathers = passes * (2 * model.in_passes - model.gathered_once)
        return passes * gradients + model.width * (
            gathers if backend.reshard_after_forward else model.in_passes
        )
    if backend.zero_stage == 3:  # small tensors stay whole, and are gathered once after the update
        limit = backend.deepspeed.get("zero_optimization", {}).get("stage3_param_persistence_threshold", 1e5)
        small = sum(length for length in map(prod, model.shapes.values()) if length <= limit)
        large = model.elements - small
        again = max(0, large - model.gathered)  # what it has room for stays for the backward pass
        return passes * gradients + model.width * (passes * (large + again) + small)
    # Stages 1 and 2 all-reduce whole gradients.
    return 2 * (passes if backend.zero_stage == 2 else 1) * gradients + model.width * model.trainable


def sum_width(backend: BackendConfig) -> int:
    return 2 if backend.name == "fsdp" and backend.reduce_dtype == "bf16" else FP32


def demo_payload(model: ModelSize, dims: ParallelDims) -> int:
    """What one replica sends to each of the others in a step."""
    if dims.dp_outer == 1 or dims.independent:
        return 0
    return sum(
        DeMo.payload_bytes(model.shapes[n], model.method.options | own) for n, own in model.options.items()
    )
