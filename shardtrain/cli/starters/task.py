"""A model, a loss and a dataset in plain PyTorch. Nothing here knows about ranks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset


def build(width: int) -> nn.Module:
    """Called with the recipe's `model.args`."""
    return nn.Sequential(
        nn.Linear(2, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1)
    )


def loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    """The mean over the batch's samples. If they hold unequal numbers of targets, return (total, count)."""
    points, heights = batch
    return F.mse_loss(model(points).squeeze(-1).float(), heights.float())


def dataset(split: str, samples: int) -> Dataset | None:
    """The whole of a split, "train" or "eval": shardtrain shuffles and shards it. None if there is none."""
    seed, count = (0, samples) if split == "train" else (1, samples // 8)
    points = 4 * torch.rand(count, 2, generator=torch.Generator().manual_seed(seed)) - 2
    return TensorDataset(points, points[:, 0].sin() * points[:, 1].cos())
