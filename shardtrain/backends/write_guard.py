"""A sharded engine shows the model a copy of its weights, so what a pass writes to them is lost."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class WriteGuard:
    """Looks at passes 1, 2, 4, 8 and so on. What it finds stays on the device until it is asked for."""

    def __init__(self, parameters: Callable[[], dict[str, nn.Parameter]]) -> None:
        self._parameters = parameters
        self._passes = 0
        self._written: dict[str, Tensor] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        training = torch.is_grad_enabled()
        self._passes += training
        before = self._checksums() if training and self._passes.bit_count() == 1 else {}
        yield
        for name, checksum in (self._checksums() if before else {}).items():
            self._written[name] = (checksum != before[name]) | self._written.get(name, False)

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

    def _checksums(self) -> dict[str, Tensor]:
        return {name: p.data.sum(dtype=torch.float32).nan_to_num() for name, p in self._parameters().items()}
