"""Attention over sequences that are split between ranks, as in DeepSpeed-Ulysses.

A rank has every head of its own tokens. One all-to-all gives it every token of some heads, it attends as one
device would, and a second all-to-all trades back. Shapes: R ranks, S tokens of a slice, T = R × S.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtrain.distributed.collectives import exchanged
from shardtrain.distributed.world import Group
from shardtrain.ops.attention import causal_attention, has_kernel
from shardtrain.ops.autocast import autocast_dtype

WINDOW_QUERIES = 512  # that attend at once where there is no kernel for a window


@dataclass(eq=False)
class SplitAttention:
    """Causal attention for one batch. It takes and returns this rank's slice."""

    group: Group
    edges: list[int]  # where each sample starts in the whole batch, flattened, and then the batch's end
    starts: Tensor  # the same, on the device
    is_packed: bool  # whether any row has several
    is_real_BS: Tensor | None = None  # False for padding on the left, which attends to nothing

    def __call__(
        self,
        query_BHSK: Tensor,
        key_BGSK: Tensor,
        value_BGSK: Tensor,
        window: int | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        """The result is (B, S, H, K)."""
        query, key, value = self._trade_tokens_for_heads(query_BHSK, key_BGSK, value_BGSK)
        window = window if window and window < query.shape[2] else None
        if not self.is_packed and not window:
            mixed_BTHK = _attend(query, key, value, None, scale, dropout)
        elif has_kernel(query, value) and not dropout:
            mixed_BTHK = causal_attention(query, key, value, self.starts, window, scale)
        else:
            mixed_BTHK = _sample_by_sample(self, query, key, value, window, scale, dropout)
        mixed_RSBHK = exchanged(mixed_BTHK.transpose(0, 1), self.group).unflatten(0, (self.group.size, -1))
        mixed_BSHK = mixed_RSBHK.permute(2, 1, 0, 3, 4).flatten(2, 3).contiguous()
        return mixed_BSHK if self.is_real_BS is None else mixed_BSHK * self.is_real_BS[:, :, None, None]

    def _trade_tokens_for_heads(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        ranks, groups = self.group.size, key.shape[1]
        if groups % ranks:  # ranks whose queries share a key head each get a copy of it
            copies = math.lcm(groups, ranks) // groups
            key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
        dtype = autocast_dtype(value)
        parts_RSBHK = [
            x.to(dtype).unflatten(1, (ranks, -1)).permute(1, 3, 0, 2, 4) for x in (query, key, value)
        ]
        sent = torch.cat([part.flatten(3) for part in parts_RSBHK], 3)
        received = exchanged(sent, self.group).flatten(0, 1)
        pieces = received.split([part.shape[3] * part.shape[4] for part in parts_RSBHK], 2)
        return [
            piece.unflatten(2, part.shape[3:]).permute(1, 2, 0, 3)
            for piece, part in zip(pieces, parts_RSBHK, strict=True)
        ]


@torch.compiler.disable  # it would be compiled again for every way to pack a row
def _sample_by_sample(
    batch: SplitAttention, query: Tensor, key: Tensor, value: Tensor, window: int | None, *options: Any
) -> Tensor:
    """Where there is no variable-length kernel. A mask is at most a few queries by a window."""
    lengths = [stop - start for start, stop in pairwise(batch.edges)]
    samples = (
        x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2).split(lengths, 2) for x in (query, key, value)
    )
    mixed = []
    for queries, keys, values in zip(*samples, strict=True):
        length = queries.shape[2]
        if not window or length <= window:
            mixed.append(_attend(queries, keys, values, None, *options))
            continue
        # Additive already, so that the blocks keep views of one mask for the backward pass, and not copies.
        band = queries.new_ones(WINDOW_QUERIES, WINDOW_QUERIES + window - 1).triu().tril(window - 1).log()
        for index, block in enumerate(queries.split(WINDOW_QUERIES, 2)):
            first = index * WINDOW_QUERIES - window + 1
            seen = slice(max(0, first), index * WINDOW_QUERIES + block.shape[2])
            mask = band[: block.shape[2], seen.start - first : seen.stop - first]
            mixed.append(_attend(block, keys[:, :, seen], values[:, :, seen], mask, *options))
    return torch.cat(mixed, 1)[0].unflatten(0, (len(query), -1))


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, dropout: float
) -> Tensor:
    # A GPU's only kernel for fp32 or a mask does not group heads, and PyTorch would form every score instead.
    if query.is_cuda and (mask is not None or not has_kernel(query, value)):
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    is_grouped = key.shape[1] != query.shape[1]
    mixed_BHTK = F.scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=is_grouped
    )
    return mixed_BHTK.transpose(1, 2)
