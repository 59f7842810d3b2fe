"""Computing with a packed 4-bit weight, which is dequantized for one product at a time."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardtrain.extras import install_command, require
from shardtrain.terminal import warn_once
from shardtrain.weights.four_bit import BLOCK, ROW, look_up, unpack

_PIECES, _SMALLEST_PIECE = 16, 256  # rows. Without the kernel, a weight is looked up in pieces


class Packing(NamedTuple):
    """What the bytes of a packed weight do not say."""

    shape: tuple[int, ...]
    kind: str
    dtype: torch.dtype


def dequantize(packed: Tensor, packing: Packing, after: Tensor | None = None) -> Tensor:
    """`after` is not read. It keeps a compiler from saving an earlier call's result for this one."""
    values = torch.ops.shardtrain.dequantize(packed, packing.kind, packing.dtype, after)
    return values[: prod(packing.shape)].view(packing.shape)


def linear(inputs: Tensor, packed: Tensor, packing: Packing, addend: Tensor | None) -> Tensor:
    """`F.linear`, where `addend` is a bias or has a row for each of the flattened inputs."""
    rows = inputs.reshape(-1, inputs.shape[-1]).to(packing.dtype)
    addend = None if addend is None else addend.to(packing.dtype)
    return _Linear.apply(rows, addend, packed, packing).view(*inputs.shape[:-1], packing.shape[0])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, addend: Tensor | None, packed: Tensor, packing: Packing) -> Tensor:
        # Not `save_for_backward`: recomputation ends at a block's last saved tensor, and so skips the
        # product of its last layer.
        ctx.packed, ctx.packing, ctx.is_bias = packed, packing, addend is not None and addend.ndim == 1
        weight = dequantize(packed, packing).T
        return rows @ weight if addend is None else torch.addmm(addend, rows, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad, (for_rows, for_addend, *_) = grads[0], ctx.needs_input_grad
        of_rows = grad @ dequantize(ctx.packed, ctx.packing, grad) if for_rows else None
        return of_rows, (grad.sum(0) if ctx.is_bias else grad) if for_addend else None, None, None


def _dequantize(packed: Tensor, kind: str, dtype: torch.dtype, after: Tensor | None) -> Tensor:
    if kernel := _kernel(packed.is_cuda):
        codes, scales = unpack(packed, dtype)
        return kernel(codes, scales, BLOCK, kind, (len(scales), BLOCK), dtype).view(-1)
    values, rows = _blank(packed, kind, dtype, after), max(_SMALLEST_PIECE, len(packed) // _PIECES)
    for piece, target in zip(packed.split(rows), values.split(rows * ROW), strict=True):
        target.copy_(look_up(*unpack(piece, dtype), kind))
    return values


def _blank(packed: Tensor, kind: str, dtype: torch.dtype, after: Tensor | None) -> Tensor:
    return packed.new_empty(packed.shape[0] * ROW, dtype=dtype)


@cache
def _kernel(on_gpu: bool) -> Callable[..., Tensor] | None:
    if find_spec("bitsandbytes"):
        require("bitsandbytes", "qlora")
        return torch.ops.bitsandbytes.dequantize_4bit.default
    if on_gpu:
        warn_once(f"4-bit weights are slow without bitsandbytes' kernel. Run: {install_command('qlora')}")
    return None


# One operator, which the compiler and the estimate of memory need not look into.
_LIBRARY = torch.library.Library("shardtrain", "FRAGMENT")
_LIBRARY.define("dequantize(Tensor packed, str kind, ScalarType dtype, Tensor? after) -> Tensor")
_LIBRARY.impl("dequantize", _dequantize, "CompositeExplicitAutograd")
torch.library.register_fake("shardtrain::dequantize", _blank, lib=_LIBRARY)
