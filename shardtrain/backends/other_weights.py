"""Letting the model compute with other weights for a while, such as their average."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor

from shardtrain.backends.base import Backend


@contextmanager
def computing_with(backend: Backend, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Between two steps, on all ranks together. `weights` has values for some shards, by their names.

    To need no memory, the values change places: inside the block, `weights` holds the shards' own.
    An exception leaves them so, since it ends the run, and the other ranks may not be there to gather with.
    """
    _swap(backend, weights)
    yield
    _swap(backend, weights)


def _swap(backend: Backend, weights: Mapping[str, Tensor]) -> None:
    for shard in backend.shards:
        if (other := weights.get(shard.name)) is not None:
            own = shard.weight.clone()
            shard.weight.copy_(other)
            other.copy_(own)
    backend.refresh()
