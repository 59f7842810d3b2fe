"""Making room for the plain loop, which holds a whole model in fp32 and so may need more than the run."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from shardtrain.backends.activation_checkpoint import recomputed
from shardtrain.hf.key_value_cache import train_without_cache, unless_cached
from shardtrain.models.blocks import find_blocks
from shardtrain.ops.attention import heads_for_a_fused_kernel
from shardtrain.training.memory_advice import shortage_behind
from shardtrain.transforms import Transform, replace_forward
from shardtrain.weights.blueprint import Blueprint

Result = TypeVar("Result")
HOST = torch.device("cpu")
_ATTENTION = F.scaled_dot_product_attention
_NEED_NO_VALUES = [getattr(Tensor, name).__get__ for name in ("dtype", "grad", "requires_grad", "shape")]


@dataclass(frozen=True)
class Room:
    device: torch.device  # that computes
    home: torch.device  # of the weights, their gradients and the optimizer
    note: str = ""

    def fill(self, blueprint: Blueprint) -> None:
        model = blueprint.module
        for each in filter(None, (blueprint, blueprint.frozen)):
            each.move_buffers(self.device)
            each.fill(each.module.parameters(), self.home)
        if self.home != self.device:
            train_without_cache(model)
            for block in find_blocks(model):
                forward = _OnDevice(self.device)(block.forward)  # a pass's mode is off in a recomputation
                forward = unless_cached(recomputed(forward, block), forward)
                replace_forward(block, Transform.RECOMPUTE_AND_COMPILE, forward)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Around passes."""
        with ExitStack() as stack:
            if self.device != HOST:
                stack.enter_context(_OnDevice(self.device))
            if self.home != self.device:
                stack.enter_context(torch.autograd.graph.save_on_cpu())
            yield


def rooms_for(device: torch.device) -> list[Room]:
    """The quickest first."""
    if device == HOST:
        return [Room(HOST, HOST)]
    return [
        Room(device, device),
        Room(device, HOST, "To fit, the plain loop kept its weights on the host, and recomputed each block."),
        Room(HOST, HOST, "One block or the logits did not fit on one GPU, so the plain loop ran on the CPU."),
    ]


def where_it_fits(rooms: list[Room], train: Callable[[Room], Result]) -> Result:
    """Takes the rooms that are too small off the list."""
    while True:
        try:
            return train(rooms[0])
        except Exception as error:
            if len(rooms) == 1 or shortage_behind(error) is None:
                raise
            del rooms[0]
        free_the_device()


def free_the_device() -> None:
    """Of an earlier model, whose hooks make cycles. NCCL and cuBLAS cannot use what torch has cached."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


class _OnDevice(TorchFunctionMode, ContextDecorator):
    """Brings a weight on the host to the operation that reads it, and keeps attention fused in fp32."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        changes_a_flag = getattr(func, "__name__", "") in ("__set__", "requires_grad_")
        if changes_a_flag or func in _NEED_NO_VALUES:
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(nn.Parameter, lambda p: p.to(self._device), (args, kwargs or {}))
        if func is _ATTENTION and kwargs.get("enable_gqa") and len(args) >= 3:
            args = args[0], *heads_for_a_fused_kernel(*args[:3]), *args[3:]
        return func(*args, **kwargs)
