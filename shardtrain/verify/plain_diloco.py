"""DiLoCo's replicas simulated in one process, with torch's own SGD for the outer step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.config.schema.sync import SyncConfig
from shardtrain.models.buffers import load_buffers, saved_buffers
from shardtrain.optim.quantized_sum import SPACING, TILE_SIDE, signs
from shardtrain.verify.plain_demo import DenseTiles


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
