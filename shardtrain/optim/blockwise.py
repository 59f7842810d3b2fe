"""What Shampoo and SOAP share: batches of blocks (along the first dimension), and their preconditioners."""

import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from shardtrain.optim.base import BaseOptimizer, Group, Options, Shape, is_stack
from shardtrain.optim.stacks import Batch, Grid, Slot, Stack, cut, stackable, state_key

# Data-centre GPUs, which multiply in float64 at no less than half their speed in float32. Others do so at
# a 32nd or a 64th.
FAST_FLOAT64 = {(7, 0), (8, 0), (9, 0), (9, 4), (10, 0)}


class BlockwiseOptimizer(BaseOptimizer):
    """Optimizes each block of a tensor on its own.

    A parameter's state is `step` and, for each shape of block in it, one tensor for each slot:
    `momentum_128x64` is (blocks, 128, 64), with the blocks in row-major order.
    """

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        super().__init__(params, defaults)
        self._stacks: dict[tuple[Any, ...], list[Stack]] = {}
        self.refresher = Refresher()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._stacks, self.refresher = {}, Refresher()

    @staticmethod
    def slots(block: Shape, options: Options) -> dict[str, Slot]:
        """The state of one block."""
        raise NotImplementedError

    def directions(self, batch: Batch, options: Options) -> Tensor:
        """Advances the batch's state, and returns what each block descends along."""
        raise NotImplementedError

    @classmethod
    def state_shapes(cls, shape: Sequence[int], options: Options) -> dict[str, Shape]:
        return {
            state_key(name, grid.block): (len(grid), *slot.shape)
            for grid in _grids(shape, options)
            for name, slot in cls.slots(grid.block, options).items()
        }

    @staticmethod
    def independent_rows(shape: Sequence[int], options: Options) -> int | None:
        rows = max(options["max_preconditioner_dim"], 2)  # A chunk of one row would lose a dimension.
        return rows if len(shape) and shape[0] >= 2 * rows else None

    def update(self) -> None:
        # The stacks follow from the state alone, not from its history, so a resumed run rounds the same way.
        members = [self._members(group) for group in self.param_groups]
        layouts = [_layout(params, group) for params, group in zip(members, self.param_groups, strict=True)]
        self._stacks = {
            layout: stacks
            for layout, stacks in self._stacks.items()
            if layout in layouts and all(stack.is_current(self.state) for stack in stacks)
        }
        for group, params, layout in zip(self.param_groups, members, layouts, strict=True):
            if layout not in self._stacks:
                self._stacks[layout] = self._stack(params, group)
            for param in params:
                if param.grad is not None:
                    self.state[param]["step"] += 1
            for stack in self._stacks[layout]:
                for batch in stack.batches(self.state):
                    batch.descend(self.directions(batch, group), group)
        self.refresher.report_failures()

    def _members(self, group: Group) -> list[Tensor]:
        return [p for p in group["params"] if p.numel() and (p.grad is not None or self.state.get(p))]

    def _stack(self, params: list[Tensor], options: Options) -> list[Stack]:
        for param in params:
            self.check_state(param, options)
        for param in params:
            self.state[param]["step"] = int(self.state[param].get("step", 0))
        grids = [(p, grid) for p in params for grid in _grids(p.shape, options)]
        return [
            Stack(alike, self.slots(alike[0][1].block, options), self.state) for alike in stackable(grids)
        ]


def accumulate(factors: Sequence[Tensor], grads: Tensor, decay: float) -> None:
    """Averages in `U Uᵀ`, for the gradient U unfolded along each factor's dimension. A decay of 1 sums."""
    for dim, factor in enumerate(factors, start=1):
        unfolded = grads.movedim(dim, 1).reshape(len(grads), grads.shape[dim], -1)
        factor.baddbmm_(unfolded, unfolded.mT, beta=decay, alpha=1 - decay or 1)


def transform(blocks: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Contracts each dimension of the blocks with the rows of its matrix: `Aᵀ X B` for blocks of order 2."""
    result = blocks
    for matrix in matrices:
        # Each product moves the leading dimension to the end, so no transpose is ever copied.
        result = torch.bmm(result.reshape(len(blocks), matrix.shape[1], -1).mT, matrix)
    return result.view(blocks.shape)


def _grids(shape: Sequence[int], options: Options) -> list[Grid]:
    return cut(shape, options["max_preconditioner_dim"], is_stack(shape, options))


def _layout(params: list[Tensor], options: Options) -> tuple[Any, ...]:
    """All that a group's stacks depend on."""
    return (
        options["max_preconditioner_dim"],
        options.get("grafting"),
        options.get("stacked"),
        *map(id, params),
    )


def prefers_products(factors: Tensor) -> bool:
    """Whether batched float64 arithmetic beats `eigh` and `qr` on these, with no loss of precision.

    CUDA decomposes a batch one matrix at a time, and `eigh` makes the host wait. A CPU does neither.
    """
    if not factors.is_cuda or factors.dtype != torch.float32:
        return False
    device = torch.cuda.get_device_properties(factors.device)
    return (device.major, device.minor) in FAST_FLOAT64


class Refresher:
    """Gives a block on which a method fails its last good preconditioner, and warns."""

    def __init__(self) -> None:
        self._unread: deque[tuple[torch.Event, Tensor, int]] = deque()

    def compute(
        self,
        decomposition: Callable[..., Tensor],
        products: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        last: Tensor,
    ) -> Tensor:
        """Either function of `inputs`. `products` must not raise, but gives a failed block NaN."""
        if not prefers_products(last):
            return _decompose(decomposition, inputs, last)
        result = products(*inputs)
        good = result.sum(dim=(1, 2), keepdim=True).isfinite()
        if good.is_cuda:
            verdict = torch.empty((), dtype=torch.bool, device="cpu", pin_memory=True)
            verdict.copy_(good.all(), non_blocking=True)
            copied = torch.cuda.current_stream(good.device).record_event()
            self._unread.append((copied, verdict, last.shape[-1]))
        elif not good.all():
            _warn(last.shape[-1])
        return torch.where(good, result, last)

    def report_failures(self) -> None:
        """Of the refreshes that the device has finished. It never waits, so it may warn a step late."""
        while self._unread and self._unread[0][0].query():
            _, verdict, side = self._unread.popleft()
            if not verdict:
                _warn(side)


def _decompose(function: Callable[..., Tensor], inputs: Sequence[Tensor], last: Tensor) -> Tensor:
    """A block on which `function` fails is retried in float64."""
    if (result := _attempt(function, inputs)) is not None:
        return result
    if len(last) > 1:
        # torch does not say which blocks failed, and the others must not notice.
        halves = zip(*(tensor.chunk(2) for tensor in (last, *inputs)), strict=True)
        return torch.cat([_decompose(function, half, kept) for kept, *half in halves])
    if (result := _attempt(function, [tensor.double() for tensor in inputs])) is not None:
        return result.to(last.dtype)
    _warn(last.shape[-1])
    return last


def _attempt(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor | None:
    try:
        result = function(*inputs)
    except torch.linalg.LinAlgError:
        return None
    return result if result.sum().isfinite() else None


def _warn(side: int) -> None:
    warnings.warn(
        f"A factor of side {side} could not be decomposed, even in float64, so its block keeps "
        "the last good preconditioner. Look for infinite or NaN gradients.",
        RuntimeWarning,
        stacklevel=2,
    )
