"""About how long a step takes. The rates are round figures, which serve only to put layouts in order."""

from dataclasses import dataclass, replace
from math import log2

from shardtrain.config.plan import Plan
from shardtrain.sizing.devices import Devices
from shardtrain.sizing.model_size import FP32, ModelSize
from shardtrain.sizing.traffic import bytes_sent

HOST_LINK = 20e9  # bytes a second
HOST_LOOKUP_COST = 1.02  # of an embedding on the host, for which each pass waits once
HOST_UPDATES = 1e9  # weights a second
# More than recomputation costs: a split waits for other ranks in every layer, and not every model allows one.
SPLIT_COST, SPLIT_COST_PER_DOUBLING = 1.35, 0.05
# Forward passes that each kind of recomputation adds to the arithmetic, and to the host's work. The selective
# kind repeats only what is cheap, and its policy sees every operation in Python.
RECOMPUTED: dict[bool | str, tuple[float, float]] = {
    False: (0, 0),
    "selective": (0.25, 2),
    True: (1, 1),
    "offload": (1.25, 1.25),
}


@dataclass(frozen=True)
class Throughput:
    flops: float
    in_node: float  # bytes a second
    between_nodes: float
    module_s: float  # what a pass spends on each parameter's operations, whatever its size
    gather_s: float  # what a sharded engine adds to that
    overlap: float  # the share of communication that can hide behind computation


GPU = Throughput(flops=400e12, in_node=300e9, between_nodes=40e9, module_s=1e-4, gather_s=1e-4, overlap=0.8)
CPU = Throughput(flops=50e9, in_node=0.5e9, between_nodes=0.5e9, module_s=1e-4, gather_s=5e-4, overlap=0.0)


def step_seconds(plan: Plan, model: ModelSize, sample_flops: float, devices: Devices) -> float:
    """`sample_flops`: of a forward pass."""
    backend, dims, passes = plan.recipe.backend, plan.dims, plan.grad_accum_steps
    rates = GPU if devices.are_gpus else CPU
    usual = 2 + model.trainable / model.elements
    sweeps, host_sweeps = (usual + more for more in RECOMPUTED[backend.activation_checkpointing])
    work = sweeps * sample_flops * plan.micro_batch_size / dims.ranks_per_sample / rates.flops
    overhead = len(model.shapes) * (
        rates.module_s * host_sweeps / 3 + rates.gather_s * backend.gathers_weights
    )
    if (split := dims.ranks_per_sample * dims.ep) > 1:
        work *= SPLIT_COST + SPLIT_COST_PER_DOUBLING * log2(split)
    computing, sending = passes * (work + overhead), _sending_seconds(plan, model, devices, rates)

    held = model.trainable / dims.replica
    offloading = (backend.offload != "none") * held * (2 * FP32 / HOST_LINK + 1 / HOST_UPDATES)
    if backend.offload == "all":
        weights = FP32 * held + model.fixed / dims.replica
        offloading += passes * (2 * weights + FP32 * held) / HOST_LINK
    computing *= HOST_LOOKUP_COST if backend.offload_embedding else 1
    return computing + sending - rates.overlap * min(computing, sending) + offloading


def _sending_seconds(plan: Plan, model: ModelSize, devices: Devices, rates: Throughput) -> float:
    backend, dims, passes = plan.recipe.backend, plan.dims, plan.grad_accum_steps
    in_all = bytes_sent(model, backend, dims, passes)
    in_replica = bytes_sent(model, backend, replace(dims, dp_outer=1, dp_replicate=1), passes)

    def rate(ranks: int) -> float:
        return rates.in_node if ranks <= devices.node_size(plan.ranks) else rates.between_nodes

    return in_replica / rate(dims.replica) + max(0, in_all - in_replica) / rate(plan.world_size)
