"""From each tile's DCT coefficients to the few that DeMo sends, and from every replica's few to tiles."""

import torch
from torch import Tensor

from shardtrain.optim.dct import Tiling, inverse_dct, sparse_inverse_dct

HEAT_SIZE = 4  # Scores that one maximum stands for, in each round of `_largest`.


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
