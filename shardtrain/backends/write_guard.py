"""A sharded engine shows the model a copy of its weights, so what a pass writes to them is lost."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.errors import UserError


class WriteGuard:
    """Looks at passes 1, 2, 4, 8 and so on. What it finds stays on the device until it is asked for."""

    def __init__(self, model: nn.Module, units: list[nn.Module], blind_to_units: bool) -> None:
        """The weights of `units` are whole only inside their calls; with `blind_to_units`, not even there."""
        self._model, self._passes, self._looking = model, 0, False
        self._written: dict[str, Tensor] = {}
        names = {parameter: name for name, parameter in model.named_parameters()}
        for unit in units:
            own = [names.pop(parameter) for parameter in unit.parameters()]
            if not blind_to_units:
                unit.forward = self._guarded(unit.forward, own)
        self._outside_units = list(names.values())

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around a forward pass."""
        training = torch.is_grad_enabled()
        self._passes += training
        self._looking = training and self._passes.bit_count() == 1
        with self._comparing(self._outside_units):
            yield
        self._looking = False

    def doubt(self) -> Tensor | int:
        return torch.stack(list(self._written.values())).any().double() if self._written else 0

    def finding(self) -> str | None:
        for name, written in self._written.items():
            if written:
                return (
                    f"model: the forward pass or the loss writes to the parameter {name}. A sharded backend "
                    "shows them a copy, so the write would be lost. Keep it in a buffer, or use ddp."
                )
        return None

    def clear(self) -> None:
        self._written.clear()

    def _guarded(self, forward: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
        def guarded(*arguments: Any, **keywords: Any) -> Any:
            if not self._looking:
                return forward(*arguments, **keywords)
            with self._comparing(names):
                return forward(*arguments, **keywords)

        return guarded

    @contextmanager
    def _comparing(self, names: list[str]) -> Iterator[None]:
        before = {name: self._checksum(name) for name in names if self._looking}
        yield
        for name, checksum in before.items():
            self._written[name] = (self._checksum(name) != checksum) | self._written.get(name, False)

    def _checksum(self, name: str) -> Tensor:
        return self._model.get_parameter(name).data.sum(dtype=torch.float32).nan_to_num()


def refuse_renormalised_embeddings(model: nn.Module) -> None:
    """Each rank would rescale the rows of its own samples, in its own copy."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise UserError(
                f"model: {name} has max_norm, so its forward pass writes to the parameter {name}.weight. "
                "That works only under ddp on one rank. Normalise its output instead."
            )
