"""DeMo: decoupled momentum (Peng et al. 2024, arXiv 2411.19870)."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from shardtrain.optim.base import BaseOptimizer, Shape, descend, gradient, state_dtype
from shardtrain.optim.compression import decode, take_largest
from shardtrain.optim.dct import Tiling, add_dct
from shardtrain.optim.options import COUNT, FRACTION, NON_NEGATIVE, SWITCH, Options, is_stack, whole
from shardtrain.optim.payload import Payload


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

    rules: ClassVar = {
        "lr": NON_NEGATIVE,
        "weight_decay": NON_NEGATIVE,
        "compression_decay": FRACTION,
        "compression_topk": COUNT,
        "compression_chunk": whole(1, 256),  # An index into a tile has 16 bits.
        "stacked": SWITCH,
    }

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
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "compression_decay": compression_decay,
            "compression_topk": compression_topk,
            "compression_chunk": compression_chunk,
            "stacked": stacked,
        }
        super().__init__(params, defaults)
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
