"""This rank's device, and the settings of its process that a large job needs."""

import os
import platform
import resource
import warnings
from contextlib import suppress
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from shardtrain.config.problems import counted
from shardtrain.config.ranks import driver_is_mismatched, local_rank, visible_gpus
from shardtrain.errors import UserError

Tree = TypeVar("Tree")

ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
_REGISTER_HOOK = "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"
_ON_THE_CPU = "To train on the CPU, hide the GPUs: CUDA_VISIBLE_DEVICES= shardtrain ..."


def choose_device() -> torch.device:
    if not cuda_is_usable():
        return torch.device("cpu")
    rank, gpus = local_rank(), torch.cuda.device_count()
    if rank >= gpus and not _is_bound_by_slurm(gpus):
        raise UserError(f"Local rank {rank} has no GPU: this node shows {gpus}. Start fewer ranks.")
    return torch.device("cuda", rank % gpus)


def pinned(tree: Tree, device: torch.device) -> Tree:
    """So that the host need not wait for its tensors' copies to `device`."""
    return tree_map_only(Tensor, Tensor.pin_memory, tree) if device.type == "cuda" else tree


def cuda_is_usable() -> bool:
    """False if no GPU is visible. One that torch cannot use is an error, or it would idle unnoticed."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # every rank would say what the error below says
        if torch.cuda.is_available():
            return True
        if driver_is_mismatched():
            raise UserError(
                "This node's NVIDIA driver and its libraries are of different versions, so no GPU can be "
                f"used. Reboot it, or reload the driver.\n{_ON_THE_CPU}"
            )
        if gpus := visible_gpus():
            raise UserError(f"This node shows {counted(gpus, 'GPU')}, but {_why_not_cuda()}\n{_ON_THE_CPU}")
    return False


def use_expandable_segments() -> None:
    """Tensors of varying size fragment fixed segments. To be called before the first allocation on a GPU."""
    if any(name in os.environ for name in ALLOCATOR_VARIABLES):
        return
    if any(os.environ.get(name, "0") != "0" for name in (_REGISTER_HOOK, f"TORCH_{_REGISTER_HOOK}")):
        return  # NCCL cannot register segments that grow
    if "microsoft" in platform.release().lower():
        return  # WSL's driver fails to map them
    os.environ["PYTORCH_ALLOC_CONF"] = setting = "expandable_segments:True"
    torch._C._accelerator_setAllocatorSettings(setting)  # torch reads the variable once, and may have


def raise_open_files_limit() -> None:
    """The store has connections from every rank, and gloo to every rank: the usual 1,024 are soon gone."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2**20 if hard == resource.RLIM_INFINITY else min(hard, 2**20)
    with suppress(ValueError):  # macOS has a lower limit than the one that it reports
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _why_not_cuda() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
    build = f"torch {torch.__version__}, built for CUDA {torch.version.cuda},"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"{build} cannot start it: {error}"
    return f"{build} finds none."


def _is_bound_by_slurm(gpus: int) -> bool:
    """Whether this task is shown only its own share of the node's GPUs, as under --gpus-per-task."""
    if "SHARDTRAIN_SRUN" not in os.environ:
        return False
    on_node = os.environ.get("SLURM_GPUS_ON_NODE")
    return local_rank() < int(on_node) if on_node else gpus == 1
