"""Batched linear algebra on blocks and their Kronecker factors. The first dimension counts the blocks."""

from collections.abc import Sequence

import torch
from torch import Tensor


def accumulate(factors: Sequence[Tensor], grads: Tensor, decay: float) -> None:
    """Averages in `U Uᵀ`, for the gradient U unfolded along each factor's dimension. A decay of 1 sums."""
    for dim, factor in enumerate(factors, start=1):
        unfolded = grads.movedim(dim, 1).reshape(len(grads), grads.shape[dim], -1)
        factor.baddbmm_(unfolded, unfolded.mT, beta=decay, alpha=1 - decay or 1)


def transform(blocks: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Contracts each dimension of the blocks with the rows of its matrix: `Aᵀ X B` for blocks of order 2."""
    result = blocks
    for matrix in matrices:
        # Each product moves the leading dimension to the end, so no transpose is ever copied.
        result = torch.bmm(result.reshape(len(blocks), matrix.shape[1], -1).mT, matrix)
    return result.view(blocks.shape)
