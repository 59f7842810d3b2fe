"""The geometry of cutting a tensor into blocks that are small enough to precondition."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from shardtrain.optim.base import Shape


@dataclass(frozen=True)
class Grid:
    """A box of equal blocks inside a tensor. In a stack of matrices, `counts` has one dimension more."""

    merged_shape: Shape
    origin: Shape
    counts: Shape
    block: Shape

    def __len__(self) -> int:
        return math.prod(self.counts)

    @property
    def pitch(self) -> Shape:
        """From one block to the next, along each dimension of the tensor."""
        return (1,) * (len(self.counts) - len(self.block)) + self.block

    def view(self, merged: Tensor) -> Tensor:
        """The blocks in a tensor of `merged_shape`, as a view of shape (*counts, *block)."""
        strides = merged.stride()
        block_strides = tuple(side * stride for side, stride in zip(self.pitch, strides, strict=True))
        offset = sum(start * stride for start, stride in zip(self.origin, strides, strict=True))
        inner_strides = strides[-len(self.block) :]
        return merged.as_strided(
            self.counts + self.block, block_strides + inner_strides, merged.storage_offset() + offset
        )

    def bands(self, max_blocks: int) -> Iterator["Grid"]:
        """The grid in runs of whole rows of blocks, each within `max_blocks` if one row is."""
        rows = max(1, max_blocks // math.prod(self.counts[1:]))
        for row in range(0, self.counts[0], rows):
            yield replace(
                self,
                origin=(self.origin[0] + row * self.pitch[0], *self.origin[1:]),
                counts=(min(rows, self.counts[0] - row), *self.counts[1:]),
            )


def merge_dimensions(shape: Sequence[int], max_side: int) -> Shape:
    """Drops dimensions of size 1, then merges neighbours from the last while they fit in `max_side`."""
    merged: list[int] = []
    for size in reversed(shape):
        if size == 1:
            continue
        if merged and size * merged[0] <= max_side:
            merged[0] *= size
        else:
            merged.insert(0, size)
    return tuple(merged) or (1,)


def cut(shape: Sequence[int], max_side: int, stacked: bool = False) -> list[Grid]:
    """One grid for each shape of block. Each dimension has full runs and at most one short one."""
    if stacked:
        matrices = math.prod(shape[:-2])
        return [
            Grid((matrices, *grid.merged_shape), (0, *grid.origin), (matrices, *grid.counts), grid.block)
            for grid in (cut(shape[-2:], max_side) if matrices else [])
        ]
    merged = merge_dimensions(shape, max_side)
    runs_by_dimension = []
    for size in merged:
        full, rest = divmod(size, max_side)
        runs = [(0, full, max_side), (size - rest, 1, rest)]
        runs_by_dimension.append([(start, count, side) for start, count, side in runs if count and side])
    return [Grid(merged, *zip(*runs, strict=True)) for runs in itertools.product(*runs_by_dimension)]
