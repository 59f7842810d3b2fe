"""One vector for a text out of its tokens', in the ways that sentence-transformers names."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def _weighted(states_BTD: Tensor, weights_BT1: Tensor) -> Tensor:
    return (states_BTD * weights_BT1).sum(1) / weights_BT1.sum(1)


def _last(states_BTD: Tensor, mask_BT1: Tensor) -> Tensor:
    return states_BTD.take_along_dim(mask_BT1.sum(1, keepdim=True) - 1, dim=1).squeeze(1)


POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": _weighted,
    "mean_sqrt_len_tokens": lambda states, mask: _weighted(states, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda states, mask: _weighted(states, mask.cumsum(1) * mask),
    "lasttoken": _last,
}


def pooled(states_BTD: Tensor, mask_BT: Tensor, modes: Sequence[str]) -> Tensor:
    """For texts that are padded on the right. Several modes' vectors are put end to end."""
    return torch.cat([POOLINGS[mode](states_BTD, mask_BT[..., None]) for mode in modes], dim=1)
