"""Adding up the replicas' tensors from a few bits for each element, with error feedback."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.optim.optimizer import ParamsT

from shardtrain.distributed.world import Group
from shardtrain.optim.base import BaseOptimizer, Options, Shape, gradient
from shardtrain.optim.dct import Tiling, add_dct, inverse_dct

TILE_SIDE = 64
SCALE_BYTES = 4
# By bits: the distance between even levels that loses least of a standard normal variable (Max, 1960).
SPACING = {1: 1.596, 2: 0.9957, 4: 0.3352, 8: 0.0308}


class QuantizedSum(BaseOptimizer):
    """`step` overwrites each parameter with the sum of the replicas' gradients, as far as they were sent.

    It is an optimizer so that the owner exchange shows it whole tensors, and checkpoints keep its state.
    That is DeMo's: a `residual` of DCT coefficients, which holds what is yet to be sent. But DeMo sends a few
    coefficients exactly, and this sends all of them roughly, which loses less when messages are rare.
    """

    def __init__(self, params: ParamsT, *, bits: int, replicas: Group) -> None:
        super().__init__(params, {})
        self._bits, self._replicas = bits, replicas

    @classmethod
    def state_shapes(cls, shape: Sequence[int], options: Options) -> dict[str, Shape]:
        if not math.prod(shape):
            return {}
        tiling = _tiling(shape)
        return {"residual": (tiling.tiles, tiling.height, tiling.width)}

    @staticmethod
    def payload_bytes(shape: Sequence[int], bits: int) -> int:
        if not math.prod(shape):
            return 0
        tiling = _tiling(shape)
        return tiling.tiles * (SCALE_BYTES + math.ceil(tiling.area * bits / 8))

    def update(self) -> None:
        params = [param for group in self.param_groups for param in group["params"] if param.numel()]
        if not params:
            return
        messages = [self._extract(param) for param in params]
        received = torch.cat(messages)
        if self._replicas.size > 1:
            received = self._replicas.concatenate(received)
        by_tensor = received.view(self._replicas.size, -1).split([len(each) for each in messages], dim=1)
        for param, of_replicas in zip(params, by_tensor, strict=True):
            tiling = _tiling(param.shape)
            total = functools.reduce(Tensor.add_, (decode(row, tiling, self._bits) for row in of_replicas))
            tiles = inverse_dct(total).mul_(signs(tiling.height, tiling.width, param.device))
            param.copy_(tiling.join(tiles).reshape(param.shape))

    def _extract(self, param: Tensor) -> Tensor:
        """Adds the gradient to the residual, and takes out what the message that it returns stands for."""
        tiling, residual = _tiling(param.shape), self.state_of(param, {})["residual"]
        tiles = tiling.split(gradient(param)) * signs(tiling.height, tiling.width, param.device)
        add_dct(residual, tiles, beta=1, alpha=1)
        message = encode(residual.flatten(1), self._bits)
        residual.sub_(decode(message, tiling, self._bits))
        return message


def encode(coefficients: Tensor, bits: int) -> Tensor:
    """As bytes: a scale for each row, then each row's codes."""
    spacing = coefficients.square().mean(1, keepdim=True).sqrt_().mul_(SPACING[bits])
    middle = 2 ** (bits - 1)
    codes = (coefficients / spacing).nan_to_num_().floor_().add_(middle).clamp_(0, 2 * middle - 1)
    levels = codes - (middle - 0.5)
    # Fitted by least squares, so that what is left is never more than what there was.
    scales = (levels * coefficients).sum(1) / levels.square().sum(1)
    by_byte = pad(codes.to(torch.uint8), (0, -codes.shape[1] % (8 // bits))).unflatten(1, (-1, 8 // bits))
    packed = (by_byte << _shifts(bits, codes.device)).sum(2, dtype=torch.uint8)
    return torch.cat([scales.view(torch.uint8), packed.flatten()])


def decode(message: Tensor, tiling: Tiling, bits: int) -> Tensor:
    """The coefficients, as (tiles, height, width)."""
    scales, packed = message.tensor_split([SCALE_BYTES * tiling.tiles])
    codes = (packed.view(tiling.tiles, -1, 1) >> _shifts(bits, message.device)) & (2**bits - 1)
    levels = codes.flatten(1)[:, : tiling.area] - (2 ** (bits - 1) - 0.5)
    scales = scales.clone().view(torch.float32)  # in the message they may start at any byte
    return levels.mul_(scales[:, None]).view(-1, tiling.height, tiling.width)


@functools.cache
def signs(height: int, width: int, device: torch.device) -> Tensor:
    """Flipping these first makes any tile's coefficients about normal, also where its weights move as one.

    Stored residuals depend on them, so they come from arithmetic, and from no library's generator.
    """
    flips, state = [], 1
    for _ in range(height * width):
        state = state * 48271 % (2**31 - 1)  # Park and Miller's
        flips.append(1.0 if state < 2**30 else -1.0)
    return torch.tensor(flips).view(height, width).to(device)


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=device)


def _tiling(shape: Sequence[int]) -> Tiling:
    return Tiling.of(tuple(shape), TILE_SIDE)
