"""The bytes that the fullest rank holds and sends, for one backend."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from math import prod

import torch

from shardtrain.backends.zero_config import ZERO_BUCKET_ELEMENTS
from shardtrain.config.plan import Plan
from shardtrain.distributed.shard import Shard
from shardtrain.optim import DeMo
from shardtrain.update.groups import Options
from shardtrain.update.local_optimizer import LocalOptimizer
from shardtrain.update.methods import Method, Shape
from shardtrain.update.owners import assign_buckets, cut_chunks

FP32 = 4


@dataclass(frozen=True)
class ModelSize:
    shapes: Mapping[str, Shape]
    options: dict[str, Options]  # of the trainable parameters
    gathered: int  # elements that a sharded engine holds whole at once
    stays_gathered: int  # those of them that FSDP keeps from the forward pass to the backward one
    method: Method
    width: int  # bytes of an element in the passes

    @property
    def elements(self) -> int:
        return sum(map(prod, self.shapes.values()))

    @property
    def trainable(self) -> int:
        return sum(prod(self.shapes[name]) for name in self.options)


@dataclass(frozen=True)
class Footprint:
    weights: int
    gradients: int
    optimizer_state: int
    exchange_buffers: int  # the engine's, and the owners'
    offloaded: int  # the part of the above that is in host memory
    sent: int  # by a rank in a step

    @property
    def on_device(self) -> int:
        return self.weights + self.gradients + self.optimizer_state + self.exchange_buffers - self.offloaded


def footprint(plan: Plan, model: ModelSize) -> Footprint:
    label, dp_shard, offload = plan.recipe.backend.label, plan.dims.dp_shard, plan.recipe.backend.offload
    everything, trainable, width = model.elements, model.trainable, model.width
    master = FP32 * trainable // dp_shard
    keeps_all = label == "fsdp" and not plan.recipe.backend.reshard_after_forward
    gathered = model.gathered
    bucket = width * min(ZERO_BUCKET_ELEMENTS, trainable)
    # In fp32, stages 1 and 2 keep the whole gradient of a tensor that straddles two ranks' ranges.
    straddling = FP32 * max(map(prod, model.shapes.values())) if width == FP32 and dp_shard > 1 else 0
    earlier_passes = FP32 * trainable if width < FP32 and plan.grad_accum_steps > 1 else 0
    partition = width * everything // dp_shard
    weights, gradients, buffers = {
        "ddp": (FP32 * everything, master, 0),
        "zero0": (FP32 * everything, master, master),
        "fsdp": (
            FP32 * everything // dp_shard,
            master,
            (2 * width + FP32) * gathered + keeps_all * width * everything,
        ),
        "zero1": (
            width * everything + master,
            master + straddling,
            width * trainable + bucket + earlier_passes,
        ),
        "zero2": (width * everything + master, master + straddling, bucket + master),
        "zero3": (
            partition + (master if width < FP32 else 0),
            master,
            2 * width * gathered + 2 * bucket,
        ),
    }[label]
    state, owner_buffers = _owners_share(plan, model)

    offloaded = 0
    if offload != "none":
        offloaded = state + owner_buffers + (master if plan.stage else 0)
    if offload == "all":
        offloaded = state + owner_buffers + weights + gradients
    return Footprint(weights, gradients, state, buffers + owner_buffers, offloaded, _sent(plan, model))


def _owners_share(plan: Plan, model: ModelSize) -> tuple[int, int]:
    """The largest rank's optimizer state, and its whole tensors and buckets in flight."""
    dp_shard, chunks = plan.dims.dp_shard, cut_chunks(model.shapes, model.options, model.method)
    if model.method.needs == "elements":
        return FP32 * sum(chunk.cost for chunk in chunks) // dp_shard, 0
    owners = assign_buckets(chunks, model.method, plan.dims.dp, plan.recipe.backend.exchange_bucket_mb)
    state = max(sum(chunk.cost for bucket in buckets for chunk in bucket) for buckets in owners)
    lengths = [[sum(chunk.length for chunk in bucket) for bucket in buckets] for buckets in owners]
    largest = max(max(of_owner, default=0) for of_owner in lengths)
    if dp_shard == 1:
        return FP32 * state, FP32 * 2 * largest if plan.dims.dp > 1 else 0
    return FP32 * state, FP32 * (max(map(sum, lengths)) + 4 * largest)


def _sent(plan: Plan, model: ModelSize) -> int:
    """With ring collectives: a rank sends (n - 1) / n of a tensor to gather or scatter it, and twice that
    to all-reduce it."""
    dp_shard, replicas = plan.dims.dp_shard, plan.dims.dp_replicate
    along_shards, along_replicas = (dp_shard - 1) / dp_shard, (replicas - 1) / replicas
    held = model.trainable / dp_shard
    sent = along_shards * _gathered_and_scattered(plan, model) + 2 * along_replicas * _sum_width(plan) * held
    if model.method.needs != "elements":  # to the owners and back, and then to the other replicas
        sent += FP32 * (2 * along_shards * held / replicas + along_replicas * held * (1 + 1 / replicas))
    return int(sent + demo_payload(plan, model) * (plan.dims.dp_outer - 1) / plan.dims.dp)


def _gathered_and_scattered(plan: Plan, model: ModelSize) -> int:
    """Bytes in a step, among the ranks that hold one copy of the model."""
    passes, backend = plan.grad_accum_steps, plan.recipe.backend
    gradients = _sum_width(plan) * model.trainable
    if backend.name == "fsdp":
        gathers = passes * (2 * model.elements - model.stays_gathered)
        return passes * gradients + model.width * (
            gathers if backend.reshard_after_forward else model.elements
        )
    if plan.stage == 3:  # small tensors stay whole, and are gathered once after the update
        limit = backend.deepspeed.get("zero_optimization", {}).get("stage3_param_persistence_threshold", 1e5)
        small = sum(length for length in map(prod, model.shapes.values()) if length <= limit)
        large = model.elements - small
        again = max(0, large - model.gathered)  # what it has room for stays for the backward pass
        return passes * gradients + model.width * (passes * (large + again) + small)
    # Stages 1 and 2 all-reduce whole gradients.
    return 2 * (passes if plan.stage == 2 else 1) * gradients + model.width * model.trainable


def _sum_width(plan: Plan) -> int:
    backend = plan.recipe.backend
    return 2 if backend.name == "fsdp" and backend.reduce_dtype == "bf16" else FP32


def demo_payload(plan: Plan, model: ModelSize) -> int:
    """What one replica sends to each of the others in a step."""
    if plan.dims.dp_outer == 1:
        return 0
    return sum(
        DeMo.payload_bytes(model.shapes[n], model.method.options | own) for n, own in model.options.items()
    )


def with_measured_state(method: Method) -> Method:
    """For a user's optimizer: step one tensor of each shape, and see what it keeps."""

    @cache
    def measure(shape: tuple[int, ...]) -> int:
        weight = torch.ones(shape).flatten() if method.needs == "elements" else torch.ones(shape)
        optimizer = LocalOptimizer(method, [Shard("", torch.Size(shape), 0, weight.view(-1))], {"": {}})
        optimizer.step([torch.randn_like(weight)], lr_scale=1.0)
        return optimizer.state_bytes() // FP32

    return replace(method, state_elements=lambda shape, options: measure(tuple(shape)))
