"""How many ranks there are, and who says so."""

import ctypes
import os
from dataclasses import dataclass
from itertools import takewhile

from shardtrain.config.problems import counted
from shardtrain.config.slurm import slurm_task
from shardtrain.errors import UserError

# A variable that only this launcher sets. accelerate starts torchrun, so it comes first.
_LAUNCHERS = {
    "SHARDTRAIN_LAUNCHER": "--nproc",
    "SHARDTRAIN_SRUN": "srun",
    "ACCELERATE_MIXED_PRECISION": "accelerate launch",
    "TORCHELASTIC_RUN_ID": "torchrun",
    "CROSS_SIZE": "deepspeed",
}
_NVML_VERSION_MISMATCH = 18


@dataclass(frozen=True)
class Ranks:
    size: int
    source: str  # in words, for people
    per_node: int | None = None  # None: one node, as far as is known
    uneven_nodes: int | None = None  # how many, where they hold different numbers of ranks

    @property
    def nodes(self) -> int:
        return self.uneven_nodes or -(-self.size // (self.per_node or self.size))

    def __str__(self) -> str:
        nodes = f" on {self.nodes} nodes" if self.nodes > 1 else ""
        return f"{counted(self.size, 'rank')}{nodes}, from {self.source}"


@dataclass(frozen=True)
class Cluster:
    """The ranks that `--nproc` starts on this node, and their place in the job."""

    ranks_per_node: int
    nodes: int = 1
    node_rank: int = 0
    host: str = "127.0.0.1"
    port: int = 0  # 0: any free one, which only a single node can use
    min_nodes: int | None = None  # if nodes come and go; `nodes` is then the most

    @property
    def ranks(self) -> Ranks:
        return Ranks(self.nodes * self.ranks_per_node, "--nproc", self.ranks_per_node)


def is_launched() -> bool:
    """Whether this process is a rank that a launcher started."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def local_rank() -> int:
    """This rank's number on its node. Under srun, LOCAL_RANK becomes that of its GPU, which may differ."""
    return int(os.environ.get("SLURM_LOCALID" if "SHARDTRAIN_SRUN" in os.environ else "LOCAL_RANK", 0))


def detect_ranks(flag: int | None = None, flag_name: str = "--world-size") -> Ranks:
    if flag is not None:
        if flag < 1:
            raise UserError(f"{flag_name} must be at least 1, not {flag}.")
        return Ranks(flag, flag_name)
    if size := _count_in("WORLD_SIZE"):
        launcher = next((name for marker, name in _LAUNCHERS.items() if marker in os.environ), "WORLD_SIZE")
        if launcher == "srun" and (task := slurm_task()) and len(set(task.tasks_per_node)) > 1:
            return Ranks(size, launcher, uneven_nodes=len(task.tasks_per_node))
        return Ranks(size, launcher, _count_in("LOCAL_WORLD_SIZE") or _count_in("LOCAL_SIZE"))
    if gpus := visible_gpus():
        return Ranks(gpus, "visible GPUs")
    return Ranks(1, "the default (no launcher and no GPU)")


def visible_gpus() -> int:
    installed = _installed_gpus()
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or installed == 0:
        return installed

    def is_device(name: str) -> bool:
        return name.startswith(("GPU-", "MIG-")) or (name.isdecimal() and int(name) < installed)

    # CUDA stops reading at the first entry that is not a device, which is how -1 hides them all.
    return len(list(takewhile(is_device, map(str.strip, chosen.split(",")))))


def driver_is_mismatched() -> bool:
    """As after an upgrade without a reboot: there are GPUs, not hidden, that cannot even be counted."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    return not hidden and _ask_nvml()[0] == _NVML_VERSION_MISMATCH


def _installed_gpus() -> int:
    return _ask_nvml()[1]


def _ask_nvml() -> tuple[int | None, int]:
    """Its status and count of GPUs. torch asks it too: it answers at once and leaves CUDA uninitialised."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None, 0
    count = ctypes.c_uint(0)
    if (status := nvml.nvmlInit_v2()) == 0:
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
        nvml.nvmlShutdown()
    return status, count.value


def _count_in(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not (text.isdecimal() and int(text) > 0):
        raise UserError(f"The environment's {variable} must be a whole number of at least 1, not {text!r}.")
    return int(text) if text else None
