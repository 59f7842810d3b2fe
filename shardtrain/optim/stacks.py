"""Keeps the state of equal blocks side by side, across parameters, so that one call steps them all."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardtrain.optim.base import Options, Shape, descend, state_dtype
from shardtrain.optim.batching import batch_elements, pack
from shardtrain.optim.blocks import Grid

States = Mapping[Tensor, dict[str, Any]]


class Slot(NamedTuple):
    """One tensor of a block's state. It starts as zeros, or as the identity."""

    shape: Shape
    identity: bool = False


class Piece(NamedTuple):
    """Blocks of one parameter, and their rows in a stack."""

    param: Tensor
    grid: Grid
    rows: slice


@dataclass
class Batch:
    """Equal blocks that are at the same step. Every tensor has one row for each block."""

    pieces: list[Piece]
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

        def step_of(piece: Piece) -> int | None:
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


def _in_rows(members: list[tuple[Tensor, Grid]]) -> list[Piece]:
    stops = itertools.accumulate(len(grid) for _, grid in members)
    return [
        Piece(param, grid, slice(stop - len(grid), stop))
        for (param, grid), stop in zip(members, stops, strict=True)
    ]


def _initial(slot: Slot, blocks: int, param: Tensor) -> Tensor:
    tensor = param.new_zeros((blocks, *slot.shape), dtype=state_dtype(param))
    if slot.identity:
        tensor.diagonal(dim1=1, dim2=2).fill_(1)
    return tensor
