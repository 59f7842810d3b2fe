"""Shampoo's inverse roots, in two ways that give the same matrix. The first dimension counts the blocks.

Both compute `(F + eps)^(-1/degree)`, with no eigenvalue counted as less than `resolution` times the largest.
Below that, an eigenvalue is rounding noise, and its inverse root would be the largest of all: the step of a
rank-deficient block would point wherever the last bits of the gradients sent it.

The products follow schedules that are worked out from bounds on the eigenvalues, never from the data. So the
host reads nothing back, and a block's result does not depend on the others in its batch.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

PANEL = 256  # Rows of a symmetric product that one call computes.
FINEST = 1e-12  # Iterations in float64 cannot tell smaller differences from their own rounding.
SQUARINGS = 10  # They find the largest eigenvalue to rounding, or to 0.2% if many lie that close to it.
HEADROOM = 1.05  # An iteration's bounds are wider than the eigenvalues by this factor.
# Both in units of rounding of the largest eigenvalue.
BLUR = 2  # An eigenvalue this near the floor may end anywhere between the two. Rounding blurs as much.
DEEPEST_NOISE = 1024  # Rounding cannot push an eigenvalue further below zero.


def root_by_eigh(factors: Tensor, degree: int, eps: float, resolution: float) -> Tensor:
    values, vectors = torch.linalg.eigh(factors)
    values = torch.maximum(values.clamp(min=0) + eps, resolution * values[:, -1:])
    return (vectors * values.pow(-1 / degree).unsqueeze(1)) @ vectors.mT


def root_by_products(factors: Tensor, degree: int, eps: float, resolution: float) -> Tensor:
    """About 70 products, in float64 so that they add no noise near the floor. NaN where they diverge."""
    tolerance = max(torch.finfo(factors.dtype).eps, FINEST)
    largest = _largest_eigenvalues(factors).double()
    scales = HEADROOM * (largest + eps)
    floors = (resolution * largest).clamp(min=eps) / scales
    # max(λ + eps, floor) = floor + max(λ + eps - floor, 0), and a projector takes that last maximum.
    excess = factors / scales
    excess = torch.lerp(excess, excess.mT, 0.5)  # Rounding may have left it a little asymmetric.
    _diagonals(excess).add_((eps / scales - floors).squeeze(2))
    gap, depth = (units * tolerance for units in (BLUR, DEEPEST_NOISE))
    floored = _multiply(_positive_projector(excess, gap, depth, tolerance), excess)
    _diagonals(floored).add_(floors.squeeze(2))
    roots = _inverse_root(floored, degree, resolution / 2, tolerance)
    return roots.mul_(scales.pow(-1 / degree)).to(factors.dtype)


def _largest_eigenvalues(factors: Tensor) -> Tensor:
    """The mean eigenvalue under the weights of a high power, as (blocks, 1, 1)."""
    tiny = torch.finfo(factors.dtype).tiny
    powers = factors / factors.abs().amax(dim=(1, 2), keepdim=True).clamp(min=tiny)
    for _ in range(SQUARINGS):
        powers = _multiply(powers, powers.mT)
        powers /= _diagonals(powers).sum(dim=1).clamp(min=tiny).view(-1, 1, 1)
    return (powers * factors).sum(dim=(1, 2), keepdim=True)


def _positive_projector(matrices: Tensor, gap: float, depth: float, tolerance: float) -> Tensor:
    """Takes eigenvalues in [-depth, -gap] to 0, and those in [gap, 1] to 1.

    Each product folds the wider of the two intervals in half, with a parabola whose vertex is at its middle.
    """
    result = matrices / (1 + depth)
    _diagonals(result).add_(depth / (1 + depth))
    below, above = (depth - gap) / (1 + depth), (depth + gap) / (1 + depth)  # [0, below], [above, 1]
    while max(below, 1 - above) > tolerance:
        if below > 1 - above:
            middle = below / 2
            a, b, c = (coefficient / (1 - middle) ** 2 for coefficient in (1, -2 * middle, middle**2))
        else:
            middle = (above + 1) / 2
            a, b, c = -1 / middle**2, 2 / middle, 0
        result = _multiply(result, result, alpha=a, beta=b)
        if c:
            _diagonals(result).add_(c)
        below, above = (a * bound**2 + b * bound + c for bound in (below, above))
    return result


def _inverse_root(matrices: Tensor, degree: int, smallest: float, tolerance: float) -> Tensor:
    """The coupled Newton iteration, for eigenvalues in [smallest, 1]. `rest` is what is left to invert."""
    first, *others = _newton_steps(degree, smallest, tolerance)
    rest = matrices
    roots = step = _line(rest, *first)
    for offset, slope in others:
        rest = _multiply(_power(step, degree), rest)
        step = _line(rest, offset, slope)
        roots = roots @ step  # These two commute too loosely for `_multiply`.
    converged = _line(rest, 1, 1).abs_().amax(dim=(1, 2), keepdim=True) < 1e-2  # one step before the end
    return roots.masked_fill_(~converged, torch.nan)


def _newton_steps(degree: int, smallest: float, tolerance: float) -> Iterator[tuple[float, float]]:
    """Each step takes x to `x (offset - slope x)^degree`, which peaks at 1 and is equal at the two bounds."""
    while 1 - smallest > degree * tolerance:
        low = max(smallest, 1e-5)  # A step takes 1 to about here. Any lower, and rounding would swamp it.
        root = low ** (1 / degree)
        zero = (1 - low * root) / (1 - root)
        peak = zero / (degree + 1)
        slope = peak ** (-1 / degree) / (zero - peak)
        yield slope * zero, slope
        smallest *= (slope * (zero - smallest)) ** degree


def _line(matrices: Tensor, offset: float, slope: float) -> Tensor:
    result = matrices * -slope
    _diagonals(result).add_(offset)
    return result


def _power(matrices: Tensor, exponent: int) -> Tensor:
    if exponent == 1:
        return matrices
    even = _power(_multiply(matrices, matrices), exponent // 2)
    return _multiply(even, matrices) if exponent % 2 else even


def _multiply(left: Tensor, right: Tensor, alpha: float = 1, beta: float = 0) -> Tensor:
    """`alpha left @ right + beta left`, for functions of one symmetric matrix.

    The result is symmetric too, so the panels below the diagonal are copied: 5/8 of the work at 1024 rows.
    """
    result = left.new_empty(left.shape)
    for start in range(0, left.shape[1], PANEL):
        rows, panel = left[:, start : start + PANEL], result[:, start : start + PANEL, start:]
        torch.baddbmm(rows[:, :, start:], rows, right[:, :, start:], alpha=alpha, beta=beta, out=panel)
        if panel.shape[2] > PANEL:
            result[:, start + PANEL :, start : start + PANEL] = panel[:, :, PANEL:].mT
    return result


def _diagonals(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2)
