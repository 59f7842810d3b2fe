"""DeMo: decoupled momentum (Peng et al. 2024, arXiv 2411.19870)."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from shardtrain.optim.base import BaseOptimizer, descend, gradient, state_dtype
from shardtrain.optim.dct import Tiling, add_dct, inverse_dct, sparse_inverse_dct
from shardtrain.optim.options import COUNT, FRACTION, NON_NEGATIVE, Options, whole
from shardtrain.optim.payload import Payload

# How many entries of a tile the first round of `largest` lets one maximum stand for.
HEAT_SIZE = 8


class DeMo(BaseOptimizer):
    """Replicas exchange the largest DCT coefficients of their momentum instead of their gradients.

    Give each replica its own gradients, never averaged, and the same parameters in the same order. All must
    call `step`, which is one collective. A replica that lacks a gradient sends nothing for that tensor and
    follows the others.

    A parameter's state is `residual`: what this replica has not sent yet, as DCT coefficients of shape
    (tiles, height, width).

    Args:
        lr: How far each weight moves in a step.
        weight_decay: Decoupled weight decay.
        compression_decay: Decay of the residual.
        compression_topk: Coefficients sent for each tile.
        compression_chunk: Longest side of a tile.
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
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "compression_decay": compression_decay,
            "compression_topk": compression_topk,
            "compression_chunk": compression_chunk,
        }
        super().__init__(params, defaults)
        self.process_group = process_group
        self.bytes_sent = 0

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"process_group": self.process_group, "bytes_sent": self.bytes_sent}

    @staticmethod
    def state_elements(shape: Sequence[int], options: Options) -> int:
        if not math.prod(shape):
            return 0
        tiling = _tiling(shape, options)
        return tiling.tiles * tiling.area

    @staticmethod
    def independent_rows(shape: Sequence[int], options: Options) -> int | None:
        return None  # The tiles' height depends on the number of rows.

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
        stepping = [param.grad is not None for param, _ in members]
        for position, (param, group) in enumerate(members):
            if stepping[position]:
                payload.write(position, *self._extract(param, group))

        if dist.is_initialized() and dist.get_world_size(self.process_group) > 1:
            payload.all_gather(self.process_group)
            self.bytes_sent = payload.nbytes
            if not all(stepping):
                stepping = payload.written()

        for position, (param, group) in enumerate(members):
            if stepping[position]:
                tiling = _tiling(param.shape, group)
                values, indices = payload.read(position)
                tiles = decode(values.to(param.device, state_dtype(param)), indices.to(param.device), tiling)
                descend(param, tiling.join(tiles.sign_()).view(param.shape), group)

    def _extract(self, param: Tensor, options: Options) -> tuple[Tensor, Tensor]:
        """Adds the gradient to the residual, and takes out each tile's largest coefficients."""
        tiles, state = _tiling(param.shape, options).split(gradient(param)), self.state[param]
        if not state:
            state["residual"] = tiles.new_zeros(tiles.shape)
        if state["residual"].shape != tiles.shape:
            raise ValueError(
                f"DeMo: the residual of a {tuple(param.shape)} parameter was made with other options. "
                f"It is {tuple(state['residual'].shape)}; this compression_chunk needs {tuple(tiles.shape)}."
            )
        add_dct(state["residual"], tiles, beta=options["compression_decay"], alpha=options["lr"])
        residual = state["residual"].view(len(tiles), -1)
        indices = largest(residual.abs(), min(options["compression_topk"], residual.shape[1]))
        values = residual.gather(1, indices)
        residual.scatter_(1, indices, 0)
        return values, indices


def largest(scores: Tensor, k: int) -> Tensor:
    """The indices of the k largest scores in each row, in any order."""
    rows, size = scores.shape
    heats = size // HEAT_SIZE
    if size % HEAT_SIZE or heats < 4 * k:
        return scores.topk(k, sorted=False).indices
    # `topk` is far slower than `amax`, and the k largest scores all run in the k heats with the best winners.
    best_heats = scores.view(rows, HEAT_SIZE, heats).amax(dim=1).topk(k, sorted=False).indices
    finalists = (best_heats.unsqueeze(2) + torch.arange(0, size, heats, device=scores.device)).flatten(1)
    return finalists.gather(1, scores.gather(1, finalists).topk(k, sorted=False).indices)


def decode(values: Tensor, indices: Tensor, tiling: Tiling) -> Tensor:
    """The tiles whose coefficients are means over the replicas that sent them. The inputs are (replicas, n).

    A zero counts as not sent: `topk` picks zeros only from a tile that has nothing else, and arbitrarily.
    """
    values, indices = values.unflatten(1, (tiling.tiles, -1)), indices.unflatten(1, (tiling.tiles, -1))
    replicas, _, k = values.shape
    if replicas == 1 and k < tiling.height + tiling.width:
        return sparse_inverse_dct(values[0], indices[0].long(), tiling.height, tiling.width)

    sums, senders = values.new_zeros(2, tiling.tiles, tiling.area)
    # One replica at a time: its indices are distinct, so even atomic additions have one order everywhere.
    for sent, positions in zip(values, map(Tensor.long, indices), strict=True):
        sums.scatter_add_(1, positions, sent)
        senders.scatter_add_(1, positions, sent.ne(0).to(sent.dtype))
    return inverse_dct(sums.div_(senders.clamp_(min=1)).view(-1, tiling.height, tiling.width))


def _tiling(shape: Sequence[int], options: Options) -> Tiling:
    return Tiling.of(tuple(shape), options["compression_chunk"])


def _coefficients_sent(shape: Sequence[int], options: Options) -> int:
    tiling = _tiling(shape, options)
    return tiling.tiles * min(options["compression_topk"], tiling.area)
