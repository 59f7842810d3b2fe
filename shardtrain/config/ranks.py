"""How many ranks there are, and who says so."""

import ctypes
import os
from dataclasses import dataclass
from itertools import takewhile

from shardtrain.config.problems import counted
from shardtrain.errors import UserError

# A variable that only this launcher sets. accelerate starts torchrun, so it comes first.
_LAUNCHERS = {
    "SHARDTRAIN_LAUNCHER": "--nproc",
    "ACCELERATE_MIXED_PRECISION": "accelerate launch",
    "TORCHELASTIC_RUN_ID": "torchrun",
    "CROSS_SIZE": "deepspeed",
}


@dataclass(frozen=True)
class Ranks:
    size: int
    source: str  # in words, for people
    per_node: int | None = None  # None: one node, as far as is known

    @property
    def nodes(self) -> int:
        return -(-self.size // (self.per_node or self.size))

    def __str__(self) -> str:
        nodes = f" on {self.nodes} nodes" if self.nodes > 1 else ""
        return f"{counted(self.size, 'rank')}{nodes}, from {self.source}"


def detect_ranks(flag: int | None = None, flag_name: str = "--world-size") -> Ranks:
    if flag is not None:
        if flag < 1:
            raise UserError(f"{flag_name} must be at least 1, not {flag}.")
        return Ranks(flag, flag_name)
    if size := _count_in("WORLD_SIZE"):
        launcher = next((name for marker, name in _LAUNCHERS.items() if marker in os.environ), "WORLD_SIZE")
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


def _installed_gpus() -> int:
    """Asks NVML, as torch does: it answers at once and leaves CUDA uninitialised."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return 0
    count = ctypes.c_uint(0)
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
        nvml.nvmlShutdown()
    return count.value


def _count_in(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not (text.isdecimal() and int(text) > 0):
        raise UserError(f"The environment's {variable} must be a whole number of at least 1, not {text!r}.")
    return int(text) if text else None
