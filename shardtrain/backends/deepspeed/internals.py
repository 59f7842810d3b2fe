"""Every use of DeepSpeed's private names. They were checked against the versions in `TESTED`."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.backends.pinned import host_tensors_like
from shardtrain.distributed.shard import even_range
from shardtrain.errors import RunError
from shardtrain.extras import require

TESTED = ">=0.20.3,<0.21"


def import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    os.environ.setdefault("LOCAL_RANK", "0")
    logging.disable(logging.WARNING)  # its import reports on every op that it could compile
    try:
        deepspeed = require("deepspeed", "deepspeed")
    finally:
        logging.disable(logging.NOTSET)
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # its own calls
    deepspeed.utils.logger.setLevel(logging.ERROR)
    if device.type == "cpu":
        with _private_names():
            # Otherwise the first start compiles for a minute, and hangs on the lock of a killed build.
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
            # It asks for fp16 instructions; torch computes in fp16 without them.
            deepspeed.get_accelerator().is_fp16_supported = lambda: True
    else:
        _pin_exactly(deepspeed.get_accelerator(), device)
    return deepspeed


def _pin_exactly(accelerator: Any, gpu: torch.device) -> None:
    """It would use torch's allocator, which rounds an offloaded shard up to a power of two."""

    def empty(like: Tensor, shape: Any) -> Tensor:
        return host_tensors_like([like.new_empty(shape, device="meta")], gpu)[0]

    accelerator._torch_empty_pinned = empty
    accelerator._torch_pin_memory = lambda x: x if x.is_pinned() else empty(x, x.shape).copy_(x)


def flat_fragment(parameter: Any) -> tuple[int, Tensor | None]:
    """Stages 1 and 2: where this rank's fp32 range of a parameter starts, and the range if there is one."""
    with _private_names():
        mapping = parameter._hp_mapping
        return (0, None) if mapping is None else (mapping.lp_fragment_address.start, mapping.hp_fragment.data)


def flat_fragment_grad(parameter: Any) -> Tensor:
    with _private_names():
        mapping = parameter._hp_mapping
        address = mapping.lp_fragment_address
        grad = mapping.get_lp_grad_fragment(parameter._index_in_param_group).view(-1)
    return grad if len(grad) == address.numel else grad.narrow(0, address.start, address.numel)


def partition(optimizer: Any, parameter: Any, index: int, parts: int) -> tuple[int, Tensor]:
    """Stage 3: the same, less the padding."""
    with _private_names():
        start, stop = even_range(parameter.ds_numel, index, parts)
        weight, _ = optimizer._get_fp32_opt_state_partition(parameter, release_swap_buffers=False)
    return start, weight.data[: stop - start]


def passes_partition(parameter: Any) -> Tensor:
    """Stage 3: this rank's range of the weights that the passes gather, with its padding."""
    with _private_names():
        return parameter.ds_tensor.data


def publish_weights(optimizer: Any, stage: int) -> None:
    """The part of `step` that casts the fp32 ranges, and hands them to the passes."""
    with _private_names():
        if stage < 3:
            optimizer.update_lp_params()
            return
        optimizer._partition_all_parameters()
        for sub_group in range(len(optimizer.fp16_groups)):
            optimizer._reassign_or_swap_out_partitioned_parameters(sub_group)
        optimizer._post_step(timer_names=set())


def gather_as_one(block: nn.Module) -> None:
    """Stage 3 gathers each layer's weights in hooks on that layer, and every hook breaks a compiled graph."""
    deepspeed = require("deepspeed", "deepspeed")
    for layer in list(block.modules())[1:]:
        for parameter in layer.parameters(recurse=False):
            deepspeed.zero.register_external_parameter(block, parameter)
        layer._parameters = dict(layer._parameters)
        for hooks in (layer._forward_pre_hooks, layer._forward_hooks):
            for key in [key for key, hook in hooks.items() if hook.__module__.startswith("deepspeed.")]:
                del hooks[key]


def partition_grad(optimizer: Any, parameter: Any, length: int) -> Tensor:
    with _private_names():
        grad, _ = optimizer._get_fp32_grad_state_partition(parameter, release_swap_buffers=False)
    return grad[:length]


@contextmanager
def _private_names() -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        raise RunError(
            f"This DeepSpeed keeps its shards elsewhere ({error}). Run: pip install 'deepspeed{TESTED}'"
        ) from error
