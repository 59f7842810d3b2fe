"""The sample that sets a pass's peak, since a batch is padded to its largest."""

from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import IterableDataset

from shardtrain.data.sources import Data
from shardtrain.errors import ShardtrainError

LOOKED_AT = 256


def largest_sample(data: Data) -> Any:
    """Of the first few hundred, and the longest that a built-in format has found.

    None if they cannot be read, which the run itself will explain.
    """
    try:
        if data.has_images:  # collating them decodes them, and the format has already found the heaviest
            return max(data.longest, key=lambda sample: collated_bytes(data, sample))
        return max(chain(data.longest, _first_samples(data)), key=lambda sample: collated_bytes(data, sample))
    except ShardtrainError:
        raise
    except Exception:
        return None


def _first_samples(data: Data) -> Iterable[Any]:
    if data.first_epoch is not None:
        return data.first_epoch.peek(LOOKED_AT)
    if isinstance(data.train, IterableDataset):
        return islice(data.train, LOOKED_AT)
    return (data.train[index] for index in range(min(LOOKED_AT, len(data.train))))


def collated_bytes(data: Data, sample: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(data.collate([sample])) if isinstance(leaf, Tensor))
