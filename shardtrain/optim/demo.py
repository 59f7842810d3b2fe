"""DeMo: decoupled momentum (Peng et al. 2024, arXiv 2411.19870)."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from shardtrain.config.schema.optimizer import DeMoConfig
from shardtrain.optim.base import (
    BaseOptimizer,
    Options,
    Shape,
    descend,
    gradient,
    is_stack,
    state_dtype,
)
from shardtrain.optim.dct import Tiling, add_dct, decode, take_largest

VALUE_BYTES, INDEX_BYTES, FLAG_BYTES = 4, 2, 1


class DeMo(BaseOptimizer):
    """Replicas exchange the largest DCT coefficients of their momentum instead of their gradients.

    Give each replica its own gradients, never averaged, and the same parameters in the same order. All must
    call `step`, which is one collective. A replica that lacks a gradient sends nothing for that tensor and
    follows the others.

    A parameter's state is `residual`: what this replica has not sent yet, as DCT coefficients of shape
    (tiles, height, width). That of a stack of matrices is `stacked_residual`.

    Args:
        lr: How far each weight moves in a step.
        weight_decay: Decoupled weight decay.
        compression_decay: Decay of the residual.
        compression_topk: Coefficients sent for each tile.
        compression_chunk: Longest side of a tile.
        stacked: Treat a tensor of (..., rows, columns) as separate matrices, as fused experts are.
        process_group: The replicas. Default: every rank, or this process alone without `torch.distributed`.

    Attributes:
        bytes_sent: The size of this replica's buffer in the last step; 0 when it is alone.
    """

    schema = DeMoConfig

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        *,
        weight_decay: float = 0.0,
        compression_decay: float = 0.999,
        compression_topk: int = 32,
        compression_chunk: int = 64,
        stacked: bool | None = None,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(params, locals())
        self.process_group = process_group
        self.bytes_sent = 0

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"process_group": self.process_group, "bytes_sent": self.bytes_sent}

    @classmethod
    def state_shapes(cls, shape: Sequence[int], options: Options) -> dict[str, Shape]:
        if not math.prod(shape):
            return {}
        tiling = _tiling(shape, options)
        # Two names, since 64 stacked matrices have as many tiles as one matrix of 64 rows, but other ones.
        key = "stacked_residual" if is_stack(shape, options) else "residual"
        return {key: (tiling.tiles, tiling.height, tiling.width)}

    @staticmethod
    def payload_bytes(shape: Sequence[int], options: Options) -> int:
        """What a tensor adds to `bytes_sent`."""
        return Payload.bytes_for(_coefficients_sent(shape, options)) if math.prod(shape) else 0

    def update(self) -> None:
        members = [
            (param, group) for group in self.param_groups for param in group["params"] if param.numel()
        ]
        if not members:
            return
        payload = Payload([_coefficients_sent(p.shape, group) for p, group in members], members[0][0].device)
        for position, (param, group) in enumerate(members):
            if param.grad is not None:
                payload.write(position, *self._extract(param, group))

        alone = not dist.is_initialized() or dist.get_world_size(self.process_group) == 1
        if not alone:
            payload.all_gather(self.process_group)
            self.bytes_sent = payload.nbytes

        for position, (param, group) in enumerate(members):
            if param.grad is not None:
                _follow(param, *payload.read(position), group)
            elif not alone:
                # Whether another replica had a gradient is known on the device, and asking would wait for it.
                _follow(moved := param.clone(), *payload.read(position), group)
                param.copy_(moved.where(payload.written(position).to(param.device), param))

    def _extract(self, param: Tensor, options: Options) -> tuple[Tensor, Tensor]:
        """Adds the gradient to the residual, and takes out each tile's largest coefficients."""
        [residual] = self.state_of(param, options).values()
        tiles = _tiling(param.shape, options).split(gradient(param))
        add_dct(residual, tiles, beta=options["compression_decay"], alpha=options["lr"])
        return take_largest(residual.view(len(tiles), -1), options["compression_topk"])


class Payload:
    """What the replicas send each other in a step, as one buffer of bytes.

    Each has a row: every fp32 value, every 16-bit index, then a flag for each tensor written.
    """

    def __init__(self, counts: Sequence[int], device: torch.device) -> None:
        """`counts` is the number of coefficients of each tensor."""
        self._bounds = [0, *itertools.accumulate(counts)]
        self.nbytes = sum(map(self.bytes_for, counts))
        # Rows must start on a multiple of four bytes to be read as floats. The padding is not sent.
        padded = self.nbytes + -self.nbytes % VALUE_BYTES
        self._hold(torch.zeros(1, padded, dtype=torch.uint8, device=device))

    @staticmethod
    def bytes_for(coefficients: int) -> int:
        return coefficients * (VALUE_BYTES + INDEX_BYTES) + FLAG_BYTES

    def write(self, position: int, values: Tensor, indices: Tensor) -> None:
        span = self._span(position)
        self._values[0, span] = values.flatten()
        self._indices[0, span] = indices.flatten()
        self._flags[0, position].fill_(1)

    def all_gather(self, group: dist.ProcessGroup | None) -> None:
        rows = self._rows.new_empty(dist.get_world_size(group), self._rows.shape[1])
        dist.all_gather(list(rows[:, : self.nbytes]), self._rows[0, : self.nbytes], group)
        self._hold(rows)

    def written(self, position: int) -> Tensor:
        """Whether any replica wrote this tensor."""
        return self._flags[:, position].bool().any()

    def read(self, position: int) -> tuple[Tensor, Tensor]:
        """A tensor's values and uint16 indices, as views of (replicas, count). Zeros if unwritten."""
        span = self._span(position)
        return self._values[:, span], self._indices[:, span]

    def _span(self, position: int) -> slice:
        return slice(self._bounds[position], self._bounds[position + 1])

    def _hold(self, rows: Tensor) -> None:
        values_end = self._bounds[-1] * VALUE_BYTES
        indices_end = values_end + self._bounds[-1] * INDEX_BYTES
        self._rows = rows
        self._values = rows[:, :values_end].view(torch.float32)
        self._indices = rows[:, values_end:indices_end].view(torch.uint16)
        self._flags = rows[:, indices_end : self.nbytes]


def _follow(weight: Tensor, values: Tensor, indices: Tensor, options: Options) -> None:
    """Steps along the sign of what the replicas sent."""
    tiling = _tiling(weight.shape, options)
    tiles = decode(values.to(weight.device, state_dtype(weight)), indices.to(weight.device), tiling)
    descend(weight, tiling.join(tiles.sign_()).view(weight.shape), options)


def _tiling(shape: Sequence[int], options: Options) -> Tiling:
    return Tiling.of(tuple(shape), options["compression_chunk"], is_stack(shape, options))


def _coefficients_sent(shape: Sequence[int], options: Options) -> int:
    tiling = _tiling(shape, options)
    return tiling.tiles * min(options["compression_topk"], tiling.area)
