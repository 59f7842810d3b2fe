"""Dealing a step's samples to its passes by their length, so that little of a pass is padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils._pytree import tree_leaves

from shardtrain.data.order.batches import BatchLayout, even_share


def length_of(sample: Any) -> int:
    """A measure of its tokens, for a sample of a built-in format."""
    return sum(len(leaf) for leaf in tree_leaves(sample) if isinstance(leaf, np.ndarray) and leaf.ndim == 1)


def places_by_length(lengths: Sequence[int], layout: BatchLayout) -> list[int]:
    """The places of a global batch, in the order in which `layout` is to cut it.

    No sample leaves its replica, and the micro-batches are the same on any number of ranks. Ranks wait for
    each other, so those of one turn get neighbours in length, and each turn starts from the other end.
    """
    places, ranks = list(range(len(lengths))), layout.world_size // layout.parts
    for part in range(layout.parts):
        span = even_share(len(lengths), layout.parts, part)
        if len(passes := layout.micro_batches(span)) < 2:
            continue
        turns = {
            index: (turn, -rank if turn % 2 else rank)
            for rank in range(ranks)
            for turn, index in enumerate(even_share(len(passes), ranks, rank))
        }
        longest_first = iter(sorted(span, key=lambda place: -lengths[place]))
        # A pass with fewer samples takes the shortest, whichever rank has it.
        for index in sorted(turns, key=lambda index: (-passes[index].samples, turns[index])):
            for slot in range(passes[index].start, passes[index].stop):
                places[slot] = next(longest_first)
    return places
