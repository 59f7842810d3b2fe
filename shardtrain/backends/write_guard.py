"""What a pass writes to the weights is lost on a sharded engine, and stays on one rank on the others."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.distributed.world import Group
from shardtrain.errors import UserError
from shardtrain.transforms import Transform, replace_forward


class WriteGuard:
    """Looks at passes 1, 2, 4, 8 and so on. What it finds stays on the device until it is asked for."""

    def __init__(self, model: nn.Module, units: list[nn.Module], blind_to_units: bool) -> None:
        """The weights of `units` are whole only inside their calls; with `blind_to_units`, not even there."""
        self._model, self._passes, self._looking = model, 0, False
        self._written: dict[str, Tensor] = {}
        names = {parameter: name for name, parameter in model.named_parameters()}
        for unit in units:
            own = [names.pop(parameter) for parameter in unit.parameters() if parameter in names]
            if not blind_to_units:
                replace_forward(unit, Transform.WRITE_GUARD, self._guarded(unit.forward, own))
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

    def failed_checks(self) -> Tensor | int:
        return torch.stack(list(self._written.values())).any().double() if self._written else 0

    def finding(self) -> str | None:
        for name, written in self._written.items():
            if written:
                return (
                    f"model: the forward pass or the loss writes to the parameter {name}. A sharded backend "
                    "shows them a copy, so the write would be lost. Keep it in a buffer."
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


class ReplicaWriteGuard(WriteGuard):
    """Where every rank has its own whole weights, a write is right if all of them make the same one."""

    def __init__(self, model: nn.Module, ranks: Group) -> None:
        super().__init__(model, [], blind_to_units=True)
        self._ranks = ranks

    def failed_checks(self) -> Tensor | int:
        if not self._written:
            return 0
        return self._results().sum() * (1 if self._ranks.index else 1 - self._ranks.size)

    def finding(self) -> str | None:
        of_ranks = self._ranks.gather(self._results().tolist() if self._written else [])
        for name, *results in zip(self._written, *of_ranks, strict=True):
            if len(set(results)) > 1:
                return (
                    f"model: the forward pass or the loss writes to the parameter {name}, and each rank "
                    "writes something else, so their copies of the model would differ. Keep it in a buffer."
                )
        return None

    def _results(self) -> Tensor:
        """The bits of each written parameter's checksum: whole numbers, which add up exactly."""
        checksums = torch.stack([self._checksum(name) for name in self._written])
        return checksums.view(torch.int32).double() * torch.stack(list(self._written.values()))


def refuse_renormalised_embeddings(model: nn.Module) -> None:
    """Each rank would rescale the rows of its own samples, in its own copy."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise UserError(
                f"model: {name} has max_norm, so its forward pass writes to the parameter {name}.weight. "
                "That works only under ddp on one rank. Normalise its output instead."
            )
