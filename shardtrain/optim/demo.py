"""DeMo: decoupled momentum (Peng et al. 2024, arXiv 2411.19870)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from shardtrain.config.schema.optimizer import DeMoConfig
from shardtrain.optim.base import BaseOptimizer, Options, Shape, descend, gradient, is_stack, state_dtype
from shardtrain.optim.dct import Tiling, add_dct, decode, take_largest

VALUE_BYTES, INDEX_BYTES, FLAG_BYTES = 4, 2, 1


class DeMo(BaseOptimizer):
    """Replicas exchange the largest DCT coefficients of their momentum instead of their gradients.

    Give each replica its own gradients, never averaged, and the same parameters in the same order. All must
    call `step`, which is one collective. A replica that lacks a gradient sends nothing for that tensor and
    follows the others.

    A parameter's state is `residual`: what this replica has not sent yet, as DCT coefficients of shape
    (tiles, height, width). That of a stack of matrices is `stacked_residual`.

    Its options are the keys of `optimizer.name: demo`, which docs/reference.md describes.

    Args:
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
        return _bytes_for(_coefficients_sent(shape, options)) if math.prod(shape) else 0

    def update(self) -> None:
        members = [
            (param, group) for group in self.param_groups for param in group["params"] if param.numel()
        ]
        if not members:
            return
        counts = [_coefficients_sent(param.shape, group) for param, group in members]
        messages = _blank_messages(1, counts, members[0][0].device)
        for (param, group), values, indices, flag in zip(members, *_fields(messages, counts), strict=True):
            if param.grad is not None:
                values[0], indices[0] = map(Tensor.flatten, self._extract(param, group))
                flag.fill_(1)

        replicas = dist.get_world_size(self.process_group) if dist.is_initialized() else 1
        if replicas > 1:
            own, messages = messages[0], _blank_messages(replicas, counts, messages.device)
            dist.all_gather(list(messages), own, self.process_group)
            self.bytes_sent = len(own)

        for (param, group), values, indices, flags in zip(members, *_fields(messages, counts), strict=True):
            if param.grad is not None:
                _follow(param, values, indices, group)
            elif replicas > 1:
                # Whether another replica had a gradient is known on the device, and asking would wait for it.
                _follow(moved := param.clone(), values, indices, group)
                param.copy_(moved.where(flags.bool().any().to(param.device), param))

    def _extract(self, param: Tensor, options: Options) -> tuple[Tensor, Tensor]:
        """Adds the gradient to the residual, and takes out each tile's largest coefficients."""
        [residual] = self.state_of(param, options).values()
        tiles = _tiling(param.shape, options).split(gradient(param))
        add_dct(residual, tiles, beta=options["compression_decay"], alpha=options["lr"])
        return take_largest(residual.view(len(tiles), -1), options["compression_topk"])


def _bytes_for(coefficients: int) -> int:
    return coefficients * (VALUE_BYTES + INDEX_BYTES) + FLAG_BYTES


def _blank_messages(replicas: int, counts: list[int], device: torch.device) -> Tensor:
    """A row of bytes for each replica. Rows must start on a multiple of four bytes to be read as floats."""
    size = sum(map(_bytes_for, counts))
    return torch.zeros(replicas, size + -size % VALUE_BYTES, dtype=torch.uint8, device=device)[:, :size]


def _fields(messages: Tensor, counts: list[int]) -> tuple[Sequence[Tensor], ...]:
    """Views for each tensor: its fp32 values, its 16-bit indices, and a flag that says it was written."""
    sizes = [sum(counts) * VALUE_BYTES, sum(counts) * INDEX_BYTES, len(counts) * FLAG_BYTES]
    values, indices, flags = messages.split(sizes, 1)
    return (
        values.view(torch.float32).split(counts, 1),
        indices.view(torch.uint16).split(counts, 1),
        flags.unbind(1),
    )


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
