"""The sample that sets a pass's peak, since a batch is padded to its largest."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import IterableDataset

from shardtrain.data.sources import Data

LOOKED_AT = 256


def largest_sample(data: Data) -> Any:
    """Of the first few hundred."""
    samples: Iterable[Any]
    if isinstance(data.train, IterableDataset):
        samples = islice(data.train, LOOKED_AT)
    else:
        samples = (data.train[index] for index in range(min(LOOKED_AT, len(data.train))))
    return max(samples, key=lambda sample: collated_bytes(data, sample))


def collated_bytes(data: Data, sample: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(data.collate([sample])) if isinstance(leaf, Tensor))
