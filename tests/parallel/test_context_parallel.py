"""Slices of a batch, and attention over them, in one process."""

import pytest
import torch
import torch.nn.functional as F

from shardtrain.distributed.world import Group
from shardtrain.errors import UserError
from shardtrain.models.gpt import GPT
from shardtrain.ops import split_attention
from shardtrain.ops.attention import dense_mask
from shardtrain.tasks.causal_lm import CausalLM


class Alone(Group):
    def all_to_all(self, parts):
        return parts.clone()


@pytest.mark.parametrize("window", [None, 1, 3, 9])
def test_blocks_of_queries_attend_as_a_dense_mask_says(monkeypatch, window):
    monkeypatch.setattr(split_attention, "WINDOW_QUERIES", 4)
    torch.manual_seed(0)
    query, key, value = (torch.randn(2, heads, 19, 8) for heads in (4, 2, 2))
    starts = torch.tensor([0, 2, 19, 33, 38])
    attend = split_attention.SplitAttention(Alone((0,), 0, None), starts.tolist(), starts, is_packed=True)
    mask = dense_mask(starts, 2, 19, window)
    expected = F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
    torch.testing.assert_close(attend(query, key, value, window), expected.transpose(1, 2))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"attention_mask": [1, 0, 1, 1]}, "hides tokens inside a row"),
        ({"attention_mask": [1, 1, 0, 0], "labels": [1, 2, 3, 4]}, "padding on the right that has labels"),
        ({"position_ids": [0, 1, 5, 6]}, "must count up"),
    ],
)
def test_a_batch_that_slices_would_read_otherwise_is_refused(fields, reason):
    task = CausalLM(GPT(dim=8, layers=1, heads=2, vocab_size=8, context=8))
    task.split_sequences(Group((0, 1), 0, None), 1)
    batch = {key: torch.tensor([row]) for key, row in ({"input_ids": [1, 2, 3, 4]} | fields).items()}
    with pytest.raises(UserError, match=reason):
        task.to_device(batch, torch.device("cpu"))
