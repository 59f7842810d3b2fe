"""DeMo's replicas simulated in one process, as the paper states it: dense, and a tensor at a time."""

import itertools
import math
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class SimulatedDeMo(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], **options: Any) -> None:
        super().__init__(groups, options)
        self._grads: dict[int, dict[Tensor, Tensor | None]] = {}
        self._residuals: dict[tuple[int, Tensor, tuple[int, ...]], Any] = defaultdict(float)

    def take_gradients(self, replica: int) -> None:
        self._grads[replica] = {p: p.grad for group in self.param_groups for p in group["params"]}

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if any(grads[parameter] is not None for grads in self._grads.values()):
                    leading = parameter.shape[:-2] if group.get("stacked") else ()
                    for index in itertools.product(*map(range, leading)):  # each matrix of a stack
                        self._step_one(parameter, index, group)

    def _step_one(self, whole: Tensor, index: tuple[int, ...], group: dict[str, Any]) -> None:
        parameter = whole[index]
        tiling = DenseTiles(parameter, group["compression_chunk"])
        down, across, area = tiling.down, tiling.across, tiling.height * tiling.width
        sent = []
        for replica, grads in self._grads.items():
            grad = torch.zeros_like(parameter) if (own := grads[whole]) is None else own[index]
            tiles = tiling.split(grad)
            residual = (
                group["compression_decay"] * self._residuals[replica, whole, index] + group["lr"] * tiles
            )
            spectrum = (down @ residual @ across.T).flatten(2)
            largest = spectrum.abs().topk(min(group["compression_topk"], area)).indices
            kept = torch.zeros_like(spectrum).scatter(2, largest, 1.0).view_as(residual)
            values = spectrum.view_as(residual) * kept
            self._residuals[replica, whole, index] = residual - down.T @ values @ across
            sent.append(torch.stack([values, values != 0]))
        values, senders = torch.stack(sent).sum(0)
        update = tiling.join(down.T @ (values / senders.clamp(min=1)) @ across)
        parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(group["lr"] * update.sign())


class DenseTiles:
    """A tensor as a grid of tiles, and the matrices that transform a tile from the left and the right."""

    def __init__(self, like: Tensor, chunk: int) -> None:
        self._shape, self._rows = like.shape, like.shape[0] if like.ndim > 1 else 1
        self._columns = like.numel() // self._rows
        self.height, self.width = (_tile_side(length, chunk) for length in (self._rows, self._columns))
        self.down, self.across = _dct(self.height).to(like), _dct(self.width).to(like)

    def split(self, tensor: Tensor) -> Tensor:
        overhang = (0, -self._columns % self.width, 0, -self._rows % self.height)
        padded = F.pad(tensor.reshape(self._rows, self._columns), overhang)
        return padded.unfold(0, self.height, self.height).unfold(1, self.width, self.width)

    def join(self, tiles: Tensor) -> Tensor:
        padded = tiles.permute(0, 2, 1, 3).flatten(2).flatten(0, 1)
        return padded[: self._rows, : self._columns].reshape(self._shape)


def _tile_side(length: int, chunk: int) -> int:
    longest = min(chunk, length)
    divisor = max(side for side in range(1, longest + 1) if length % side == 0)
    return divisor if 2 * divisor >= longest else longest


def _dct(size: int) -> Tensor:
    index = torch.arange(size, dtype=torch.float64)
    basis = torch.cos(math.pi * index[:, None] * (index + 0.5) / size).round(decimals=12)  # zeros stay zeros
    return basis / basis.norm(dim=1, keepdim=True)
