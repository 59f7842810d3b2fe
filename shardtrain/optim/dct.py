"""A tensor as tiles of orthonormal DCT-II coefficients, and the few of each tile that DeMo sends."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

HEAT_SIZE = 4  # Scores that one maximum stands for, in each round of `_largest`.


@dataclass(frozen=True)
class Tiling:
    """Matrices of `rows` × `columns` in tiles of `height` × `width`, with zeros where they overhang."""

    rows: int
    columns: int
    height: int
    width: int
    matrices: int = 1

    @staticmethod
    @functools.cache
    def of(shape: Sequence[int], max_side: int, stacked: bool = False) -> "Tiling":
        """A vector is one row; a tensor of higher order is a matrix of (first dimension, the rest)."""
        if stacked:
            return replace(Tiling.of(shape[-2:], max_side), matrices=math.prod(shape[:-2]))
        rows = shape[0] if len(shape) >= 2 else 1
        columns = math.prod(shape) // rows
        return Tiling(rows, columns, _tile_side(rows, max_side), _tile_side(columns, max_side))

    @property
    def grid(self) -> tuple[int, int]:
        return math.ceil(self.rows / self.height), math.ceil(self.columns / self.width)

    @property
    def tiles(self) -> int:
        return self.matrices * math.prod(self.grid)

    @property
    def area(self) -> int:
        return self.height * self.width

    def split(self, tensor: Tensor) -> Tensor:
        """The tensor as (tiles, height, width)."""
        stack = tensor.reshape(self.matrices, self.rows, self.columns)
        overhang = (0, -self.columns % self.width, 0, -self.rows % self.height)
        if any(overhang):
            stack = pad(stack, overhang)
        _, across = self.grid
        return stack.reshape(-1, self.height, across, self.width).transpose(1, 2).flatten(0, 1)

    def join(self, tiles: Tensor) -> Tensor:
        """Undoes `split`, to (matrices, rows, columns)."""
        down, across = self.grid
        bands = tiles.unflatten(0, (-1, across)).transpose(1, 2)
        stack = bands.reshape(self.matrices, down * self.height, across * self.width)
        return stack[:, : self.rows, : self.columns]


def add_dct(coefficients: Tensor, tiles: Tensor, beta: float, alpha: float) -> None:
    """`coefficients = beta coefficients + alpha DCT(tiles)`, in place."""
    count, height, width = tiles.shape
    vertical = _waves(height, tiles).expand(count, -1, -1)
    coefficients.baddbmm_(vertical, tiles @ _waves(width, tiles).T, beta=beta, alpha=alpha)


def inverse_dct(coefficients: Tensor) -> Tensor:
    count, height, width = coefficients.shape
    vertical = _waves(height, coefficients).T.expand(count, -1, -1)
    return torch.bmm(vertical, coefficients @ _waves(width, coefficients))


def sparse_inverse_dct(values: Tensor, indices: Tensor, height: int, width: int) -> Tensor:
    """The tiles whose only coefficients are `values` at flat `indices`, both (tiles, n). Repeats add up."""
    vertical = embedding(indices // width, _waves(height, values))
    horizontal = embedding(indices % width, _waves(width, values))
    return torch.bmm(vertical.mul_(values.unsqueeze(2)).mT, horizontal)


def take_largest(coefficients: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Zeroes the k entries of largest magnitude in each row, and returns their values and indices."""
    indices = _largest(coefficients.abs(), min(k, coefficients.shape[1]))
    values = coefficients.gather(1, indices)
    coefficients.scatter_(1, indices, 0)
    return values, indices


def decode(values: Tensor, indices: Tensor, tiling: Tiling) -> Tensor:
    """The tiles whose coefficients are means over the replicas that sent them. The inputs are (replicas, n).

    A zero counts as not sent: it is picked only from a tile that has nothing else, and then arbitrarily.
    """
    values, indices = values.unflatten(1, (tiling.tiles, -1)), indices.unflatten(1, (tiling.tiles, -1))
    sums, senders = values.new_zeros(2, tiling.tiles, tiling.area)
    # One replica at a time: its indices are distinct, so even atomic additions have one order everywhere.
    for sent, positions in zip(values, map(Tensor.long, indices), strict=True):
        sums.scatter_add_(1, positions, sent)
        senders.scatter_add_(1, positions, sent.ne(0).to(sent.dtype))

    replicas, _, k = values.shape
    if replicas * k >= tiling.height + tiling.width:  # Beyond this, the dense transform is less work.
        return inverse_dct(sums.div_(senders.clamp_(min=1)).view(-1, tiling.height, tiling.width))
    values, indices = torch.cat(values.unbind(), dim=1), torch.cat(indices.long().unbind(), dim=1)
    # A coefficient is listed once for each sender, and each listing carries an equal share of the mean.
    shares = torch.where(values != 0, sums.gather(1, indices) / senders.gather(1, indices).square(), 0)
    return sparse_inverse_dct(shares, indices, tiling.height, tiling.width)


def _largest(scores: Tensor, k: int) -> Tensor:
    """The indices of the k largest scores in each row, in any order."""
    rows, size = scores.shape
    heats = size // HEAT_SIZE
    if size % HEAT_SIZE or heats < 4 * k:
        return scores.topk(k, sorted=False).indices
    # `topk` is far slower than `amax`, and the k largest scores all run in the k heats with the best winners.
    best_heats = _largest(scores.view(rows, HEAT_SIZE, heats).amax(dim=1), k)
    finalists = (best_heats.unsqueeze(2) + torch.arange(0, size, heats, device=scores.device)).flatten(1)
    return finalists.gather(1, scores.gather(1, finalists).topk(k, sorted=False).indices)


def _tile_side(size: int, max_side: int) -> int:
    longest = min(size, max_side)
    divisor = next(side for side in range(longest, 0, -1) if size % side == 0)
    # Thin tiles would compress badly, as for a vocabulary of 50,257 = 29 × 1,733. Padding is cheaper.
    return divisor if 2 * divisor >= longest else longest


def _waves(size: int, like: Tensor) -> Tensor:
    return _dct_matrix(size, like.dtype, like.device)


@functools.cache
def _dct_matrix(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Row k is the cosine of frequency k."""
    positions = torch.arange(size, dtype=torch.float64, device="cpu")
    matrix = torch.cos(math.pi / size * positions.outer(positions + 0.5)) * math.sqrt(2 / size)
    matrix[0] /= math.sqrt(2)
    # Where a wave crosses zero, `sign` would make a full step of the rounding.
    matrix[matrix.abs() < 1e-9] = 0
    return matrix.to(dtype).to(device, non_blocking=True)
