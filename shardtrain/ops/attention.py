"""Causal attention over packed samples, told where they start in place of a T×T mask."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from shardtrain.ops.autocast import autocast_dtype

_HAS_FLASH = torch.backends.cuda.is_flash_attention_available()  # not every build has
_GROUPS_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # since torch 2.12


def sample_starts(position_ids: Tensor, shape: torch.Size) -> Tensor | None:
    """Where each sample starts in the flattened batch, and then the batch's end.

    None unless the positions count up from 0 in each sample: models read other ones differently.
    """
    if position_ids.shape != shape or position_ids.is_cuda:
        return None
    is_start = position_ids == 0
    if not (is_start[:, 0].all() and (is_start[:, 1:] | (position_ids.diff() == 1)).all()):
        return None
    return F.pad(is_start.flatten(), (0, 1), value=True).nonzero().flatten().int()


def causal_attention(
    query_BHTK: Tensor,
    key_BGTK: Tensor,
    value_BGTK: Tensor,
    starts: Tensor,
    window: int | None = None,
    scale: float | None = None,
) -> Tensor:
    """By the variable-length kernel. The result is (B, T, H, K). A `window` includes the token itself."""
    rows, heads, length, _ = query_BHTK.shape
    query, key, value = (
        x.transpose(1, 2).flatten(0, 1).to(autocast_dtype(value_BGTK))
        for x in (query_BHTK, key_BGTK, value_BGTK)
    )
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if _GROUPS_HEADS:
        options["enable_gqa"] = True
    elif (group := heads // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    mixed: Any = varlen_attn(query, key, value, starts, starts, length, length, **options)
    return mixed.unflatten(0, (rows, length))


def has_kernel(query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]
    return (
        query.is_cuda
        and _HAS_FLASH
        and autocast_dtype(value) in (torch.bfloat16, torch.float16)
        and width == value.shape[-1]
        and width % 8 == 0
        and width <= 256
        and torch.cuda.get_device_capability(query.device)[0] >= 8
    )


def heads_for_a_fused_kernel(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """In fp32, a GPU takes grouped heads only in the kernel that holds the T×T scores. This repeats them."""
    group = query.shape[-3] // key.shape[-3]
    if group == 1 or not query.is_cuda or autocast_dtype(value) != torch.float32:
        return key, value
    return key.repeat_interleave(group, -3), value.repeat_interleave(group, -3)


def dense_mask(starts: Tensor, rows: int, length: int, window: int | None = None) -> Tensor:
    """(B, 1, T, T), for where there is no kernel."""
    places = torch.arange(rows * length, dtype=starts.dtype, device=starts.device)
    sample_BT = torch.bucketize(places, starts, right=True).view(rows, length)
    mask = (sample_BT[:, None, :, None] == sample_BT[:, None, None, :]).tril()
    return mask.triu(1 - window) if window else mask
