"""Tensors that stay where they are stored until a range of them is asked for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardtrain.distributed.shard import even_range
from shardtrain.distributed.world import Group

ELEMENTS_AT_ONCE = 2**22


@dataclass(frozen=True)
class LazyTensor:
    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[int, int], Tensor]  # (start, stop) -> a copy of those flattened elements

    @classmethod
    def of(cls, tensor: Tensor) -> "LazyTensor":
        return computed(tensor.shape, tensor.dtype, tensor.detach)

    def to(self, dtype: torch.dtype) -> "LazyTensor":
        return LazyTensor(self.shape, dtype, lambda start, stop: self.read(start, stop).to(dtype))

    def whole(self) -> Tensor:
        return self.read(0, self.shape.numel()).view(self.shape)

    def pieces(self, multiple_of: int = 1) -> Iterator[Tensor]:
        step, length = max(1, ELEMENTS_AT_ONCE // multiple_of) * multiple_of, self.shape.numel()
        return (self.read(start, min(start + step, length)) for start in range(0, length, step))

    def part(self, first: int, shape: torch.Size) -> "LazyTensor":
        return LazyTensor(shape, self.dtype, lambda start, stop: self.read(first + start, first + stop))

    def reordered(self, rows: Sequence[int]) -> "LazyTensor":
        row = self.shape[1:]
        return joined(self.shape, [self.part(place * row.numel(), row) for place in rows])

    def transposed(self) -> "LazyTensor":
        """Of a matrix. Each read takes all of it."""
        return computed(torch.Size(self.shape[::-1]), self.dtype, lambda: self.whole().T)

    def differs_from(self, other: "LazyTensor", ranks: Group | None = None) -> bool:
        """`ranks`, which all ask, compare a share each."""
        if self is other or self.shape != other.shape:
            return self is not other
        start, stop = even_range(self.shape.numel(), *((ranks.index, ranks.size) if ranks else (0, 1)))
        mine, theirs = (x.part(start, torch.Size([stop - start])).pieces() for x in (self, other))
        differs = not all(map(torch.equal, mine, theirs))
        return any(ranks.gather(differs)) if ranks else differs


def joined(shape: Sequence[int], parts: Sequence[LazyTensor]) -> LazyTensor:
    """The tensor that `parts` make when they are flattened and laid end to end."""
    if sum(part.shape.numel() for part in parts) != torch.Size(shape).numel():
        raise ValueError(f"tensors of unequal sizes cannot make one of {list(shape)}.")
    dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else torch.float32

    def read(start: int, stop: int) -> Tensor:
        pieces, first = [], 0
        for part in parts:
            if (low := max(start, first)) < (high := min(stop, first + part.shape.numel())):
                pieces.append(part.read(low - first, high - first).to(dtype))
            first += part.shape.numel()
        return torch.cat(pieces) if pieces else torch.empty(0, dtype=dtype)

    return LazyTensor(torch.Size(shape), dtype, read)


def computed(shape: torch.Size, dtype: torch.dtype, compute: Callable[[], Tensor]) -> LazyTensor:
    return LazyTensor(shape, dtype, lambda start, stop: compute().reshape(-1)[start:stop].clone())


def by_rows(
    shape: torch.Size, dtype: torch.dtype, width: int, compute: Callable[[int, int], Tensor]
) -> LazyTensor:
    """For values that come `width` at a time: `compute(first, last)` gives those runs of them."""

    def read(start: int, stop: int) -> Tensor:
        if start >= stop:
            return torch.empty(0, dtype=dtype)
        return compute(start // width, -(-stop // width)).reshape(-1)[start % width :][: stop - start]

    return LazyTensor(shape, dtype, read)
