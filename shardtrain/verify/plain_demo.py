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
        rows = parameter.shape[0] if parameter.ndim else 1
        columns = parameter.numel() // rows
        height, width = (_tile_side(length, group["compression_chunk"]) for length in (rows, columns))
        down, across = _dct(height).to(parameter), _dct(width).to(parameter)
        sent = []
        for replica, grads in self._grads.items():
            grad = torch.zeros_like(parameter) if (own := grads[whole]) is None else own[index]
            padded = F.pad(grad.reshape(rows, columns), (0, -columns % width, 0, -rows % height))
            tiles = padded.unfold(0, height, height).unfold(1, width, width)
            residual = (
                group["compression_decay"] * self._residuals[replica, whole, index] + group["lr"] * tiles
            )
            spectrum = (down @ residual @ across.T).flatten(2)
            largest = spectrum.abs().topk(min(group["compression_topk"], height * width)).indices
            kept = torch.zeros_like(spectrum).scatter(2, largest, 1.0).view_as(residual)
            values = spectrum.view_as(residual) * kept
            self._residuals[replica, whole, index] = residual - down.T @ values @ across
            sent.append(torch.stack([values, values != 0]))
        values, senders = torch.stack(sent).sum(0)
        tiles = down.T @ (values / senders.clamp(min=1)) @ across
        update = tiles.permute(0, 2, 1, 3).flatten(2).flatten(0, 1)[:rows, :columns].reshape(parameter.shape)
        parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(group["lr"] * update.sign())


def _tile_side(length: int, chunk: int) -> int:
    longest = min(chunk, length)
    divisor = max(side for side in range(1, longest + 1) if length % side == 0)
    return divisor if 2 * divisor >= longest else longest


def _dct(size: int) -> Tensor:
    index = torch.arange(size, dtype=torch.float64)
    basis = torch.cos(math.pi * index[:, None] * (index + 0.5) / size).round(decimals=12)  # zeros stay zeros
    return basis / basis.norm(dim=1, keepdim=True)
