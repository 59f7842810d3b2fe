"""How much work goes into one batched call."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch

T = TypeVar("T")


def batch_elements(device: torch.device) -> int:
    """The size of a batch and of its temporaries: within a CPU's cache, or enough to keep a GPU busy."""
    return 2**18 if device.type == "cpu" else 2**26


def pack(items: Iterable[T], size: Callable[[T], int], limit: float) -> Iterator[list[T]]:
    """Consecutive items in batches of at most `limit`. A larger item is a batch of its own."""
    batch: list[T] = []
    total = 0
    for item in items:
        if batch and total + size(item) > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size(item)
    if batch:
        yield batch
