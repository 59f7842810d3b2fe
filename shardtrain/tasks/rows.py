"""Tensors with a row for each sample, as passes return them and as they are put together."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtrain.errors import UserError
from shardtrain.tasks.base import Rows

Shapes = list[list[int]]  # of one sample's row in each tensor


def as_rows(result: Any, samples: int, key: str) -> Rows:
    """What the user's function `key` returned. A filler pass has rows too, though it counts no samples."""
    tensors = tuple(result) if isinstance(result, tuple | list) else (result,)
    for tensor in tensors or [result]:
        if not isinstance(tensor, Tensor) or tensor.ndim == 0 or 0 < samples != len(tensor):
            is_scalar = isinstance(tensor, Tensor) and tensor.ndim == 0
            advice = " Repeat a scalar, such as a temperature, with `.expand(samples)`." if is_scalar else ""
            raise UserError(
                f"{key} must return a tensor, or a tuple of them, with a row for each sample of the "
                f"micro-batch{f' ({samples})' if samples else ''}, not {described(tensor)}.{advice}"
            )
    return tensors


def described(value: Any) -> str:
    return f"shape {list(value.shape)}" if hasattr(value, "shape") else type(value).__name__


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


def shapes_of(rows: Rows) -> Shapes:
    return [list(tensor.shape[1:]) for tensor in rows]


def common_shapes(of_passes: Sequence[Shapes], source: str, ragged: bool) -> Shapes:
    """If the rows may be `ragged`, the largest."""
    first, *others = of_passes
    if ragged:
        return [list(map(max, zip(*shapes, strict=True))) for shapes in zip(*of_passes, strict=True)]
    if (other := next((shapes for shapes in others if shapes != first), None)) is not None:
        raise UserError(
            f"{source}: a sample's rows have the shapes {first} in one micro-batch and {other} in another. "
            "Pad them to one shape."
        )
    return first


def padded_to(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """With zeros. `shape` is that of a row."""
    missing = [wanted - size for wanted, size in zip(shape, tensor.shape[1:], strict=True)]
    return F.pad(tensor, [end for more in reversed(missing) for end in (0, more)]) if any(missing) else tensor


def joined(passes: Sequence[Rows], source: str, ragged: bool) -> Rows:
    shapes = common_shapes([shapes_of(rows) for rows in passes], source, ragged)
    return tuple(
        torch.cat([padded_to(rows[index], shape) for rows in passes]) for index, shape in enumerate(shapes)
    )
