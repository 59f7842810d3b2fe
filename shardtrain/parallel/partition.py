"""Which part of a parameter a rank computes with."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from shardtrain.distributed.shard import balanced_sizes


@dataclass(frozen=True)
class Partition:
    """Each rank along a dimension of the mesh takes some rows, or some columns."""

    along: Literal["tp", "ep"]
    ranks: int
    # To cut columns: the length of the rows that the elements are read in. Every rank takes as many of each.
    columns: int | None = None

    def shape(self, whole: torch.Size, index: int) -> torch.Size:
        if self.columns:
            return torch.Size([*whole[:-1], whole[-1] // self.ranks])
        return torch.Size([balanced_sizes(whole[0], self.ranks)[index], *whole[1:]])

    def start(self, whole: torch.Size, index: int) -> int:
        """The first element of a rank's rows."""
        return sum(balanced_sizes(whole[0], self.ranks)[:index]) * whole[1:].numel()

    def part(self, whole: Tensor, index: int) -> Tensor:
        if not self.columns:
            return whole.tensor_split(self.ranks)[index]
        runs = whole.reshape(-1, self.ranks, self.columns // self.ranks)
        return runs[:, index].reshape(self.shape(whole.shape, index))
