"""New weights that depend on the seed alone, drawn a range at a time.

An initialisation is a list of elementwise writes. They are replayed on fixed chunks of the flattened tensor,
each with its own generator, so a range costs its chunks and is the same whoever asks for it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardtrain.seeds import derive_seed

CHUNK = 2**18  # elements. Changing it changes the weights that a seed gives.


@dataclass(frozen=True)
class Write:
    """An in-place operation on a range of a flattened tensor, which treats every element alike."""

    start: int
    stop: int
    apply: Callable[[Tensor, torch.Generator], object]
    overwrites: bool = True  # False for one that rescales, shifts or clamps what is there


def draw_range(writes: Sequence[Write], seed: int, name: str, start: int, stop: int) -> Tensor:
    """Elements `start` to `stop` of the tensor that `writes` make between them."""
    values, scratch = torch.empty(stop - start), torch.empty(CHUNK)
    generator = torch.Generator()
    for first in range(start - start % CHUNK, stop, CHUNK) if stop > start else ():
        generator.manual_seed(derive_seed(seed, name, first // CHUNK) if first else derive_seed(seed, name))
        for write in writes:
            if (low := max(write.start, first)) < (high := min(write.stop, first + CHUNK)):
                write.apply(scratch[low - first : high - first], generator)
        low, high = max(start, first), min(stop, first + CHUNK)
        values[low - start : high - start] = scratch[low - first : high - first]
    return values


def covers(writes: Sequence[Write], elements: int) -> bool:
    """Whether every element gets a value."""
    reached = 0
    for start, stop in sorted((write.start, write.stop) for write in writes if write.overwrites):
        if start <= reached:
            reached = max(reached, stop)
    return reached == elements
