"""Attention over rows that share their prefixes, laid end to end so that no token is computed twice."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MASK_ALIGNMENT = 16  # a GPU's kernel would pad a mask to this, in every layer


class SharedPrefixes(NamedTuple):
    """One row of N tokens has each of P prefixes once, and then the rest of each of R rows.

    Only attention sees them as padded rows. The other fields are places in that one row.
    """

    origins_N: Tensor  # of its tokens, in the flattened padded batch
    prefixes_PT: Tensor
    rests_RQ: Tensor
    keys_RK: Tensor  # a row's prefix, and then its rest
    is_seen_RK: Tensor  # False for padding
    results_N: Tensor  # of its tokens, in the flattened prefixes and rests

    @classmethod
    def of(
        cls, groups: Sequence[Hashable], shared: Sequence[int], lengths: Sequence[int], width: int
    ) -> "SharedPrefixes":
        """For each row of a batch that is `width` wide: its group, that one's prefix, and its own length."""
        firsts = {group: row for row, group in reversed(list(enumerate(groups)))}
        leaders = sorted(firsts.values())
        spans = [(row, 0, shared[row]) for row in leaders] + list(
            zip(range(len(groups)), shared, lengths, strict=True)
        )
        origins_N = torch.cat([torch.arange(start, stop) + row * width for row, start, stop in spans])
        sizes = torch.tensor([stop - start for _, start, stop in spans])
        starts, count = sizes.cumsum(0) - sizes, len(leaders)

        def padded(part: slice) -> tuple[Tensor, Tensor]:
            steps = torch.arange(max(1, int(sizes[part].max())))
            is_real = steps < sizes[part, None]
            return (starts[part, None] + steps) * is_real, is_real

        (prefixes, in_prefix), (rests, in_rest) = padded(slice(count)), padded(slice(count, None))
        own = [leaders.index(firsts[group]) for group in groups]
        spare = -(prefixes.shape[1] + rests.shape[1]) % MASK_ALIGNMENT
        keys, is_seen = (
            torch.cat([F.pad(before[own], (spare, 0)), after], 1)
            for before, after in ((prefixes, rests), (in_prefix, in_rest))
        )
        results_N = torch.cat([in_prefix.flatten(), in_rest.flatten()]).nonzero()[:, 0]
        return cls(origins_N, prefixes, rests, keys, is_seen, results_N)

    def attention(self, dtype: torch.dtype) -> "SharedPrefixAttention":
        queries, keys = self.rests_RQ.shape[1], self.keys_RK.shape[1]
        is_seen = self.is_seen_RK[:, None, None, :].expand(-1, -1, queries, -1).tril(keys - queries)
        # To be added, and in the passes' type, so that no layer makes a copy of its own.
        mask_R1QK = torch.zeros(is_seen.shape, dtype=dtype, device=is_seen.device)
        return SharedPrefixAttention(self, mask_R1QK.masked_fill_(~is_seen, -torch.inf))


class SharedPrefixAttention:
    """A model calls it as its `split_attention`."""

    def __init__(self, layout: SharedPrefixes, mask_R1QK: Tensor) -> None:
        self._layout, self._mask_R1QK = layout, mask_R1QK

    def __call__(
        self,
        query_1HNK: Tensor,
        key_1GNK: Tensor,
        value_1GNK: Tensor,
        window: int | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
        **others: Any,
    ) -> Tensor:
        """The result is (1, N, H, K). No row is longer than a `window`."""
        assert not others, f"attention has {', '.join(others)}"
        layout, group = self._layout, query_1HNK.shape[1] // key_1GNK.shape[1]
        query, key, value = (
            x[0].transpose(0, 1).to(self._mask_R1QK.dtype) for x in (query_1HNK, key_1GNK, value_1GNK)
        )
        if query.is_cuda and group > 1:  # its fused kernels take no grouped heads with a mask
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)

        def attend(queries: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
            rows = (_rows(query, queries), _rows(key, keys), _rows(value, keys))
            options: dict[str, Any] = {
                "is_causal": mask is None,
                "enable_gqa": query.shape[1] != key.shape[1],
            }
            mixed = F.scaled_dot_product_attention(*rows, mask, dropout, scale=scale, **options)
            return mixed.transpose(1, 2).flatten(0, 1)

        prefixes = attend(layout.prefixes_PT, layout.prefixes_PT, None)
        rests = attend(layout.rests_RQ, layout.keys_RK, self._mask_R1QK)
        return torch.cat([prefixes, rests]).index_select(0, layout.results_N)[None]


def _rows(tokens_NHK: Tensor, places_RT: Tensor) -> Tensor:
    return tokens_NHK.index_select(0, places_RT.flatten()).unflatten(0, places_RT.shape).transpose(1, 2)
