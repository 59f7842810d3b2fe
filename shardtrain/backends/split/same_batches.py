"""Ranks along `tp` each load the samples that they share, which takes a dataset that is repeatable."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from shardtrain.distributed.world import Group


class SameBatches:
    """Compares them with no collective of its own."""

    def __init__(self, tp: Group) -> None:
        self._tp = tp
        self._checksum: Tensor | int = 0

    def note(self, batch: Any) -> None:
        if self._tp.size == 1:
            return
        for leaf in tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch):
            if isinstance(leaf, Tensor) and not leaf.is_complex() and not leaf.is_sparse:
                # The bits of a sum are a whole number, and those add up exactly.
                bits = leaf.sum(dtype=torch.float32).nan_to_num().view(torch.int32)
                self._checksum = self._checksum + bits.double()

    def doubt(self) -> Tensor | int:
        return self._checksum * (1 if self._tp.index else 1 - self._tp.size)

    def finding(self) -> str | None:
        if len(set(self._tp.gather(float(self._checksum)))) == 1:
            return None
        return (
            "data: the ranks that split a tensor must read the same samples, and read different ones. Let "
            "the dataset draw only from the global generators of torch, numpy or random, which are seeded."
        )

    def clear(self) -> None:
        self._checksum = 0
