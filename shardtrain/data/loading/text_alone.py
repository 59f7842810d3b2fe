"""Whether a user's dataset gives the model anything but text."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import IterableDataset

from shardtrain.data.loading.loader import seeded_sample
from shardtrain.data.sources import Data

LOOKED_AT = 256  # samples of each split


def is_text_alone(data: Data, seed: int) -> bool:
    """By samples from all over the dataset. False in any doubt, and for a stream, which looking uses up."""
    if data.files_format is not None:
        return data.files_format.holds_tokens and not data.has_images
    splits = [(data.train, data.collate), (data.eval, data.eval_collate or data.collate)]
    try:
        return all(
            not isinstance(dataset, IterableDataset)
            and all(_are_tokens(collate([seeded_sample(dataset, i, seed, 1)])) for i in _spread(len(dataset)))
            for dataset, collate in splits
            if dataset is not None
        )
    except Exception:  # the user's code, whose faults the run itself will explain
        return False


def _spread(length: int) -> list[int]:
    return sorted({place * length // LOOKED_AT for place in range(LOOKED_AT)})


def _are_tokens(batch: Any) -> bool:
    """Rows of whole numbers, and single numbers such as a sample's weight. A string may name an image."""

    def is_of_text(leaf: Any) -> bool:
        if isinstance(leaf, Tensor):
            return leaf.ndim <= (1 if leaf.is_floating_point() else 2)
        return leaf is None or isinstance(leaf, Number)

    return all(map(is_of_text, tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)))
