"""Cutting tensors into blocks small enough to precondition, and stacking equal ones for one call to step."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardtrain.optim.base import Options, Shape, batch_elements, descend, pack, state_dtype

States = Mapping[Tensor, dict[str, Any]]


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


class Slot(NamedTuple):
    """One tensor of a block's state. It starts as zeros, or as the identity."""

    shape: Shape
    identity: bool = False


class StackedBlocks(NamedTuple):
    """Blocks of one parameter, and their rows in a stack."""

    param: Tensor
    grid: Grid
    rows: slice


@dataclass
class Batch:
    """Equal blocks that are at the same step. Every tensor has one row for each block."""

    pieces: list[StackedBlocks]
    step: int
    state: dict[str, Tensor]

    def per_dimension(self, name: str) -> list[Tensor]:
        return [self.state[f"{name}{dim}"] for dim in range(len(self.pieces[0].grid.block))]

    def gradients(self) -> Tensor:
        """A copy, which the caller may overwrite."""
        grads = torch.empty_like(self.state["momentum"])
        for param, grid, blocks in self._split(grads):
            assert param.grad is not None
            blocks.copy_(grid.view(param.grad.reshape(grid.merged_shape)))
        return grads

    def descend(self, directions: Tensor, options: Options) -> None:
        for param, grid, blocks in self._split(directions):
            merged = param.reshape(grid.merged_shape)
            descend(grid.view(merged), blocks, options)
            if merged.data_ptr() != param.data_ptr():  # Such as channels-last: `reshape` had to copy.
                param.copy_(merged.view(param.shape))

    def _split(self, stacked: Tensor) -> Iterator[tuple[Tensor, Grid, Tensor]]:
        parts = stacked.split([len(piece.grid) for piece in self.pieces])
        for (param, grid, _), part in zip(self.pieces, parts, strict=True):
            yield param, grid, part.unflatten(0, grid.counts)


class Stack:
    """Takes over the state of some grids of equal blocks. Their parameters' `state` is left with views."""

    def __init__(self, members: list[tuple[Tensor, Grid]], slots: Mapping[str, Slot], states: States) -> None:
        first, block = members[0][0], members[0][1].block
        total = sum(len(grid) for _, grid in members)
        self._max_blocks = _max_blocks(block, first.device)
        self._tensors = {name: _initial(slot, total, first) for name, slot in slots.items()}
        self._views = [
            (param, state_key(name, block), tensor[rows])
            for param, _, rows in _in_rows(members)
            for name, tensor in self._tensors.items()
        ]
        self._pieces = _in_rows([(p, band) for p, grid in members for band in grid.bands(self._max_blocks)])
        for param, key, view in self._views:
            if key in states[param]:
                view.copy_(states[param][key])
            states[param][key] = view

    def is_current(self, states: States) -> bool:
        """False once someone has assigned other state to one of the parameters."""
        return all(states[param].get(key) is view for param, key, view in self._views)

    def batches(self, states: States) -> Iterator[Batch]:
        """The blocks that have a gradient. A batch is consecutive rows, so its state is a view."""

        def step_of(piece: StackedBlocks) -> int | None:
            return None if piece.param.grad is None else states[piece.param]["step"]

        for step, run in itertools.groupby(self._pieces, step_of):
            if step is None:
                continue
            for pieces in pack(run, lambda piece: len(piece.grid), self._max_blocks):
                rows = slice(pieces[0].rows.start, pieces[-1].rows.stop)
                yield Batch(pieces, step, {name: tensor[rows] for name, tensor in self._tensors.items()})


def state_key(name: str, block: Shape) -> str:
    return f"{name}_{'x'.join(map(str, block))}"


def stackable(members: list[tuple[Tensor, Grid]]) -> Iterator[list[tuple[Tensor, Grid]]]:
    """Sorts grids into stacks. These are kept small, since taking over saved state briefly doubles one."""
    kinds = defaultdict(list)
    for param, grid in members:
        kinds[grid.block, param.device, state_dtype(param)].append((param, grid))
    for (block, device, _), alike in kinds.items():
        yield from pack(alike, lambda member: len(member[1]), _max_blocks(block, device))


def _max_blocks(block: Shape, device: torch.device) -> int:
    # The factor of a thin block is far larger than the block.
    return max(1, batch_elements(device) // max(math.prod(block), max(block) ** 2))


def _in_rows(members: list[tuple[Tensor, Grid]]) -> list[StackedBlocks]:
    stops = itertools.accumulate(len(grid) for _, grid in members)
    return [
        StackedBlocks(param, grid, slice(stop - len(grid), stop))
        for (param, grid), stop in zip(members, stops, strict=True)
    ]


def _initial(slot: Slot, blocks: int, param: Tensor) -> Tensor:
    tensor = param.new_zeros((blocks, *slot.shape), dtype=state_dtype(param))
    if slot.identity:
        tensor.diagonal(dim1=1, dim2=2).fill_(1)
    return tensor
