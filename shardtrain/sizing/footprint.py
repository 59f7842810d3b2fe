"""The bytes that the fullest rank holds between passes, and those that it sends in a step."""

from dataclasses import dataclass
from functools import lru_cache

from shardtrain.backends.deepspeed.config import ZERO_BUCKET_ELEMENTS
from shardtrain.config.parallel_dims import ParallelDims
from shardtrain.config.schema.backend import BackendConfig
from shardtrain.sizing.model_size import FP32, ModelSize
from shardtrain.sizing.traffic import bytes_sent, sum_width
from shardtrain.update.routes import assign_buckets


class NoEstimate(LookupError):
    """A backend has no formula here."""


@dataclass(frozen=True)
class Footprint:
    weights: int
    gradients: int
    optimizer_state: int
    exchange_buffers: int  # the engine's, and the owners'
    offloaded: int  # the part of the above that is in host memory
    sent: int  # by a rank in a step
    in_update: int = 0  # the part of the buffers that is on the device only while the optimizer steps

    @property
    def on_device(self) -> int:
        return self.weights + self.gradients + self.optimizer_state + self.exchange_buffers - self.offloaded


def footprint(model: ModelSize, backend: BackendConfig, dims: ParallelDims, passes: int) -> Footprint:
    """`passes`: in a step."""
    label, dp_shard, offload = backend.label, dims.replica, backend.offload
    on_host = model.lookup if backend.offload_embedding and backend.holds_four_bits else 0
    trainable, width = model.trainable, model.width
    everything, in_fp32 = model.in_passes - on_host // width, FP32 * trainable + model.fixed - on_host
    master = FP32 * trainable // dp_shard
    bucket = width * min(ZERO_BUCKET_ELEMENTS, trainable)
    # In fp32, stages 1 and 2 keep the whole gradient of a tensor that straddles two ranks' ranges.
    straddling = FP32 * model.largest if width == FP32 and dp_shard > 1 else 0
    earlier_passes = FP32 * trainable if width < FP32 and passes > 1 else 0
    partition = width * everything // dp_shard
    formulas = {
        "ddp": (in_fp32, master, 0),
        "zero0": (in_fp32, master, master),
        "fsdp": (in_fp32 // dp_shard, master, 0),  # what it gathers comes and goes in a pass
        "zero1": (
            width * everything + master,
            master + straddling,
            width * trainable + bucket + earlier_passes,
        ),
        "zero2": (width * everything + master, master + straddling, bucket + master),
        "zero3": (
            partition + (master if width < FP32 else 0),
            master,
            2 * width * model.gathered + 2 * bucket,
        ),
    }
    if label not in formulas:
        raise NoEstimate(label)
    weights, gradients, buffers = formulas[label]
    if model.parts:
        weights += FP32 * model.parts.trainable_copies + width * model.parts.frozen_copies
        gradients += FP32 * model.parts.trainable_copies
    weights += model.frozen.weights(backend, dp_shard)
    buffers += model.frozen.buffers(backend, width) + kept_sums(model, backend, dims)
    average = master * model.averaged  # it lies where the fp32 weights do
    weights += average
    state, owned, in_flight = _owners_share(
        model, dims.replica, dims.dp_replicate, backend.exchange_bucket_mb
    )
    owner_buffers = owned + in_flight

    offloaded = 0
    if offload != "none":
        offloaded = state + owner_buffers + (master + average if backend.zero_stage else 0)
    if offload == "all":
        offloaded = state + owner_buffers + weights + gradients
    sent = bytes_sent(model, backend, dims, passes) + model.frozen.sent(backend, dp_shard, passes)
    in_update = in_flight if offload == "none" else 0
    weights, offloaded = weights + on_host + model.reward_models, offloaded + on_host
    return Footprint(weights, gradients, state, buffers + owner_buffers, offloaded, sent, in_update)


def kept_sums(model: ModelSize, backend: BackendConfig, dims: ParallelDims) -> int:
    """What replicas sum, FSDP keeps on the device until a step's last pass ends, beside any copy of it."""
    is_copied = backend.offload == "all" or sum_width(backend) < FP32
    if backend.name != "fsdp" or dims.dp_replicate == 1 or not is_copied:
        return 0
    return sum_width(backend) * model.trainable // dims.replica


@lru_cache(maxsize=64)  # a search asks for thousands of layouts
def _owners_share(model: ModelSize, dp_shard: int, replicas: int, bucket_mb: float) -> tuple[int, int, int]:
    """The largest rank's optimizer state, its whole tensors, and its buckets in flight."""
    chunks, ranks = model.chunks, dp_shard * replicas
    if model.method.needs == "elements":
        return FP32 * sum(chunk.cost for chunk in chunks) // dp_shard, 0, 0
    spread = model.parts.spread if model.parts else frozenset()
    at_home = {name for name, own in model.options.items() if name in spread and own.get("stacked")}
    travelling = [chunk for chunk in chunks if chunk.name not in at_home]
    owners = assign_buckets(travelling, model.method, ranks, bucket_mb)
    state = sum(chunk.cost for chunk in chunks if chunk.name in at_home) // ranks
    state += max(sum(chunk.cost for bucket in buckets for chunk in bucket) for buckets in owners)
    lengths = [[sum(chunk.length for chunk in bucket) for bucket in buckets] for buckets in owners]
    largest = max(max(of_owner, default=0) for of_owner in lengths)
    # Replicas share what they have stepped in buckets of their own, two at a time.
    shared = min(FP32 * model.trainable // dp_shard, int(2e6 * bucket_mb)) if replicas > 1 else 0
    if dp_shard == 1:
        return FP32 * state, 0, 2 * max(FP32 * largest, shared) if ranks > 1 else 0
    at_once = 4 if max(map(len, lengths)) > 1 else 3  # the next round arrives while one is stepped
    return FP32 * state, FP32 * max(map(sum, lengths)), max(at_once * FP32 * largest, 2 * shared)
