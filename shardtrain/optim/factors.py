"""Batched linear algebra on blocks and their Kronecker factors. The first dimension counts the blocks."""

import warnings
from collections.abc import Callable, Sequence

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


def decompose(function: Callable[..., Tensor], *inputs: Tensor, fallback: Tensor) -> Tensor:
    """`function(*inputs)`. A block on which it fails is retried in float64, and then gets its `fallback`."""
    if (result := _attempt(function, inputs)) is not None:
        return result
    if len(fallback) > 1:
        # torch does not say which blocks failed, and the others must not notice.
        halves = zip(*(tensor.chunk(2) for tensor in (fallback, *inputs)), strict=True)
        return torch.cat([decompose(function, *half, fallback=last) for last, *half in halves])
    if (result := _attempt(function, [tensor.double() for tensor in inputs])) is not None:
        return result.to(fallback.dtype)
    warnings.warn(
        f"A factor of side {fallback.shape[-1]} could not be decomposed, even in float64, so its block keeps "
        "the last good preconditioner. Look for infinite or NaN gradients.",
        RuntimeWarning,
        stacklevel=2,
    )
    return fallback


def _attempt(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor | None:
    try:
        result = function(*inputs)
    except torch.linalg.LinAlgError:
        return None
    return result if result.sum().isfinite() else None
