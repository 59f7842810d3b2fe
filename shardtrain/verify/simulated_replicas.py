"""DeMo's and DiLoCo's replicas simulated in one process, as the papers state them.

DeMo is dense, and goes a tensor at a time. DiLoCo's outer step is torch's own SGD.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardtrain.config.schema.sync import SyncConfig
from shardtrain.models.buffers import load_buffers, saved_buffers
from shardtrain.optim.quantized_sum import SPACING, TILE_SIDE, signs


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


class SimulatedDiLoCo:
    """Each replica has weights, buffers and an optimizer, and they take turns in the one model.

    After a `step`, the model has the shared weights and the mean of the buffers.
    """

    def __init__(
        self,
        model: nn.Module,
        create: Callable[[list[dict[str, Any]]], torch.optim.Optimizer],
        replicas: int,
        config: SyncConfig,
        total_steps: int | None,
        groups: list[dict[str, Any]],
    ) -> None:
        self._model, self._config, self._total_steps, self._step = model, config, total_steps, 0
        trained = [parameter for group in groups for parameter in group["params"]]
        self._shared, *self._own = (
            {parameter: nn.Parameter(parameter.detach().clone()) for parameter in trained}
            for _ in range(1 + replicas)
        )
        for own in self._own:
            for parameter, copy in own.items():
                vars(copy).update(vars(parameter))
        self._buffers = [self._copy_buffers() for _ in range(replicas)]
        self._inner = [
            create([group | {"params": [own[p] for p in group["params"]]} for group in groups])
            for own in self._own
        ]
        for optimizer in self._inner:
            getattr(optimizer, "train", lambda: None)()
        self.param_groups = [group for optimizer in self._inner for group in optimizer.param_groups]
        self._outer = torch.optim.SGD(
            self._shared.values(), config.lr, config.momentum, nesterov=config.momentum > 0
        )
        self._errors = [dict.fromkeys(trained, torch.zeros(())) for _ in range(replicas)]

    def enter(self, replica: int) -> None:
        self._load(self._own[replica], self._buffers[replica])

    @torch.no_grad()
    def take_gradients(self, replica: int) -> None:
        self._buffers[replica] = self._copy_buffers()
        for parameter, own in self._own[replica].items():
            own.copy_(parameter).grad = parameter.grad

    def step(self, trains: bool = True) -> None:
        self._step += 1
        device = next(iter(self._shared)).device
        for optimizer in self._inner if trains else ():
            with torch.random.fork_rng([device] if device.type == "cuda" else []):  # all draw the same
                optimizer.step()
        if self._step % self._config.every == 0 or self._step == self._total_steps:
            self._sync()
        means = {
            name: torch.stack([own[name] for own in self._buffers]).mean(0) if x.is_floating_point() else x
            for name, x in self._buffers[0].items()
        }
        self._load(self._shared, means)

    @torch.no_grad()
    def _sync(self) -> None:
        for parameter, shared in self._shared.items():
            sent = [(shared - own[parameter]).where(shared.isfinite(), 0) for own in self._own]
            if (bits := self._config.compression_bits) and shared.numel():
                for replica, errors in enumerate(self._errors):
                    sent[replica], errors[parameter] = _quantized(sent[replica], errors[parameter], bits)
            shared.grad = torch.stack(sent).mean(0)
        self._outer.step()
        for own in self._own:
            for parameter, shared in self._shared.items():
                own[parameter].copy_(shared)

    @torch.no_grad()
    def _load(self, weights: dict[nn.Parameter, nn.Parameter], buffers: dict[str, Tensor]) -> None:
        for parameter, weight in weights.items():
            parameter.copy_(weight)
        load_buffers(self._model, {name: buffer.clone() for name, buffer in buffers.items()})

    def _copy_buffers(self) -> dict[str, Tensor]:
        return {name: buffer.clone() for name, buffer in saved_buffers(self._model).items()}


def _quantized(gradient: Tensor, error: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """What the others receive of a gradient and the earlier error, and the new error, in tiles."""
    tiles = DenseTiles(gradient, TILE_SIDE)
    flips = signs(tiles.height, tiles.width, gradient.device)
    wanted = tiles.split(gradient) + error
    spectrum = tiles.down @ (flips * wanted) @ tiles.across.T
    spacing = SPACING[bits] * spectrum.square().mean((2, 3), keepdim=True).sqrt()
    highest = (2**bits - 1) / 2
    levels = ((spectrum / spacing).nan_to_num().floor() + 0.5).clamp(-highest, highest)
    scales = (levels * spectrum).sum((2, 3), keepdim=True) / levels.square().sum((2, 3), keepdim=True)
    received = flips * (tiles.down.T @ (scales * levels) @ tiles.across)
    return tiles.join(received), wanted - received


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
