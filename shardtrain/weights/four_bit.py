"""bitsandbytes' 4-bit weights: a code for each, and a scale for each block of 64 consecutive ones.

Quantizing is plain arithmetic on one block at a time, so any rank on any device gets the same codes.
"""

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtrain.weights.lazy import ELEMENTS_AT_ONCE, LazyTensor, by_rows

BLOCK = 64
BLOCKS_A_ROW = 4  # of a packed tensor, whose rows are then whole 64-bit words
ROW, CODE_BYTES = BLOCK * BLOCKS_A_ROW, BLOCK * BLOCKS_A_ROW // 2

_FP4 = (0, 0.0625, 8, 12, 4, 6, 2, 3)
# What each code stands for, as a share of its block's scale. NF4's are from QLoRA (Dettmers et al., 2023).
LEVELS = {
    "nf4": (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
        *(0.7229568362236023, 1.0),
    ),
    "fp4": tuple(sign * level / 12 for sign in (1, -1) for level in _FP4),
}


class Quantization(NamedTuple):
    """How one weight is held in 4 bits."""

    kind: str  # a key of `LEVELS`
    transposed: bool = False  # its blocks run along the first dimension, as for GPT-2's inputs × outputs


def quantize(values: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Two codes in a byte, and the scales. Zeros fill the last row."""
    blocks = F.pad(values.float(), (0, -len(values) % ROW)).view(-1, BLOCK)
    scales = blocks.abs().amax(1)
    levels, order = torch.tensor(LEVELS[kind], device=values.device).sort(stable=True)
    shares = blocks * scales.clamp(min=1e-38).reciprocal()[:, None]
    nearest = torch.bucketize(shares.view(-1), (levels[:-1] + levels[1:]) / 2, out_int32=True)
    codes = order.to(torch.uint8).index_select(0, nearest)
    return codes[::2] * 16 + codes[1::2], scales


def look_up(codes: Tensor, scales: Tensor, kind: str) -> Tensor:
    """Undoes `quantize`, in fp32."""
    pairs = _pairs(kind, codes.device).index_select(0, codes.reshape(-1).int())
    return pairs.view(torch.float32).view(len(scales), BLOCK).mul_(scales.reshape(-1, 1)).view(-1)


@cache
def _pairs(kind: str, device: torch.device) -> Tensor:
    """A byte's two values as one word, so that one lookup finds both."""
    levels = torch.tensor(LEVELS[kind])
    return torch.cartesian_prod(levels, levels).view(torch.int64).view(-1).to(device)


def rounded(weight: LazyTensor, how: Quantization) -> LazyTensor:
    """The values that a model computes with."""
    if how.transposed:
        return rounded(weight.transposed(), Quantization(how.kind)).transposed()

    def read(first: int, last: int) -> Tensor:
        return look_up(*quantize(_rows(weight, first, last), how.kind), how.kind)

    return by_rows(weight.shape, torch.float32, ROW, read)


def packed(weight: LazyTensor, how: Quantization, dtype: torch.dtype, device: torch.device) -> LazyTensor:
    """Bytes that any engine can shard: each row has 256 codes, and then their scales in `dtype`.

    bf16 holds the scales of bf16 weights exactly. The rows are quantized on the `device`, and stay there.
    """
    weight = weight.transposed() if how.transposed else weight
    shape = torch.Size([-(-weight.shape.numel() // ROW), CODE_BYTES + BLOCKS_A_ROW * dtype.itemsize])
    step = ELEMENTS_AT_ONCE // ROW

    def read(first: int, last: int) -> Tensor:
        rows = torch.empty(last - first, shape[1], dtype=torch.uint8, device=device)
        for start in range(0, last - first, step):
            some = rows[start : start + step]
            values = _rows(weight, first + start, first + start + len(some)).to(device)
            codes, scales = quantize(values, how.kind)
            some[:, :CODE_BYTES] = codes.view(len(some), -1)
            some[:, CODE_BYTES:] = scales.to(dtype).view(torch.uint8).view(len(some), -1)
        return rows

    return by_rows(shape, torch.uint8, shape[1], read)


def unpack(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The codes and the fp32 scales of a `packed` tensor."""
    codes = rows.view(torch.int64)[:, : CODE_BYTES // 8].contiguous().view(torch.uint8)
    return codes.view(-1), rows.view(dtype)[:, -BLOCKS_A_ROW:].float().flatten().contiguous()


def _rows(weight: LazyTensor, first: int, last: int) -> Tensor:
    return weight.read(first * ROW, min(last * ROW, weight.shape.numel()))
