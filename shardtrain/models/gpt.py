"""The built-in decoder-only transformer."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardtrain.ops.attention import causal_attention, dense_mask, has_kernel
from shardtrain.ops.split_attention import SplitAttention


class Block(nn.Module):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.attention_norm = nn.LayerNorm(dim)
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.attention_out = nn.Linear(dim, dim, bias=False)
        self.mlp_norm = nn.LayerNorm(dim)
        self.mlp_in = nn.Linear(dim, 4 * dim, bias=False)
        self.mlp_out = nn.Linear(4 * dim, dim, bias=False)

    def forward(
        self,
        x_BTD: Tensor,
        mask_B1TT: Tensor | None,
        starts: Tensor | None,
        split: SplitAttention | None = None,
    ) -> Tensor:
        qkv_BT3HK = self.qkv(self.attention_norm(x_BTD)).unflatten(-1, (3, self.heads, -1))
        query, key, value = (part.transpose(1, 2) for part in qkv_BT3HK.unbind(2))
        if split is not None:
            mixed_BTHK = split(query, key, value)
        elif starts is not None and has_kernel(query, value):
            mixed_BTHK = causal_attention(query, key, value, starts)
        else:
            mask = mask_B1TT if starts is None else dense_mask(starts, *x_BTD.shape[:2])
            mixed_BTHK = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
            mixed_BTHK = mixed_BTHK.transpose(1, 2)
        attended = self.attention_out(mixed_BTHK.flatten(2))
        x_BTD = x_BTD + F.dropout(attended, self.dropout, self.training)
        transformed = self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x_BTD))))
        return x_BTD + F.dropout(transformed, self.dropout, self.training)


class GPT(nn.Module):
    tp_plan: ClassVar = {
        "tokens": "embedding_rowwise",
        "blocks.*.qkv": "colwise_gather_output",  # a run of its rows is no set of heads
        "blocks.*.attention_out": "rowwise_split_input",
        "blocks.*.mlp_in": "colwise",
        "blocks.*.mlp_out": "rowwise",
        "head": "colwise_gather_output",
    }

    def __init__(
        self,
        dim: int,
        layers: int,
        heads: int,
        vocab_size: int,
        context: int,
        dropout: float = 0.0,
        tie_embeddings: bool = False,
    ) -> None:
        super().__init__()
        self.context = context
        self.tokens = nn.Embedding(vocab_size, dim)
        self.positions = nn.Embedding(context, dim)
        self.blocks = nn.ModuleList(Block(dim, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(dim)
        self.head = nn.Linear(dim, vocab_size, bias=False)
        if tie_embeddings:
            self.head.weight = self.tokens.weight

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        sample_starts: Tensor | None = None,
        split_attention: SplitAttention | None = None,
    ) -> Tensor:
        """Logits. Where `position_ids` restart at 0 a new sample begins, which sees none before it."""
        mask_B1TT = None
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)
        elif sample_starts is None and split_attention is None:
            sample_BT = (position_ids == 0).cumsum(1)
            mask_B1TT = (sample_BT[:, None, :, None] == sample_BT[:, None, None, :]).tril()
        x_BTD = self.tokens(input_ids) + self.positions(position_ids)
        for block in self.blocks:
            x_BTD = block(x_BTD, mask_B1TT, sample_starts, split_attention)
        return self.head(self.norm(x_BTD))

    def get_input_embeddings(self) -> nn.Module:
        return self.tokens

    def get_output_embeddings(self) -> nn.Module:
        return self.head
