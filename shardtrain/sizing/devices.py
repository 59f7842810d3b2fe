"""What a rank has to train on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil
import torch
import torch.nn.functional as F

from shardtrain.backends.precision import DTYPES, compute_dtype
from shardtrain.config.plan import Plan
from shardtrain.config.ranks import Ranks
from shardtrain.distributed.world import World

USABLE_SHARE = 0.9  # the rest goes to the CUDA context, NCCL and fragmentation
USUAL_NODE = 8  # GPUs
USUAL_HOST_MEMORY = 128 * 10**9  # for each of them


Kernels = Literal["gpu", "cpu", "unfused"]  # the last is a GPU that holds the scores of all pairs of tokens


@dataclass(frozen=True)
class Devices:
    are_gpus: bool
    memory: int
    host_memory: int  # a rank's share
    precision: str
    kernels: Kernels = "gpu"

    @property
    def room(self) -> int:
        return int(USABLE_SHARE * self.memory)

    @classmethod
    def of_size(cls, gpu_memory: int, precision: str) -> "Devices":
        """GPUs like this machine's, if it has any. With no size, whatever it has."""
        has_gpu = torch.cuda.is_available()
        if precision == "auto":
            precision = "bf16" if gpu_memory or has_gpu else "fp32"
        kernels = _kernels(torch.device("cuda"), DTYPES[precision]) if has_gpu else "gpu"
        return cls(bool(gpu_memory) or has_gpu, gpu_memory, USUAL_HOST_MEMORY, precision, kernels)

    @classmethod
    def at_hand(cls, plan: Plan, world: World) -> "Devices":
        """The least that any rank has. All of them must ask."""
        memory = host = _host_memory() // (plan.ranks.per_node or -(-world.size // plan.ranks.nodes))
        if are_gpus := world.device.type == "cuda":
            free, total = torch.cuda.mem_get_info(world.device)
            # Another process may hold a part. Our own context is allowed for, and must not sway the choice.
            memory = total if free > USABLE_SHARE * total else free
        dtype = compute_dtype(plan.recipe.backend.precision, world.device)
        memories, hosts = zip(*world.everyone.gather((memory, host)), strict=True)
        precision = next(name for name in DTYPES if DTYPES[name] == dtype)
        return cls(are_gpus, min(memories), min(hosts), precision, _kernels(world.device, dtype))

    def node_size(self, ranks: Ranks) -> int:
        if ranks.uneven_nodes:
            return 1
        return ranks.per_node or (min(ranks.size, USUAL_NODE) if self.are_gpus else ranks.size)


def _kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type != "cuda":
        return "cpu"
    tokens = torch.zeros(1, 1, 8, 64, dtype=dtype, device=device, requires_grad=True)
    step = F.scaled_dot_product_attention(tokens, tokens, tokens).grad_fn
    return "gpu" if "ScaledDotProduct" in str(step) else "unfused"


def _host_memory() -> int:
    limit = Path("/sys/fs/cgroup/memory.max")  # a container's
    text = limit.read_text().strip() if limit.exists() else ""
    return min(psutil.virtual_memory().total, int(text) if text.isdecimal() else 2**63)
