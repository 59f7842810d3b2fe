"""Buffers, which a forward pass may write to, such as BatchNorm's running statistics."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from shardtrain.distributed.world import World
from shardtrain.training.batch_norm import RunningStatistics


class StepBuffers:
    """Makes what a step writes to the buffers count once, on every rank, or not at all."""

    def __init__(self, model: nn.Module, world: World) -> None:
        self._model = model
        self._owners = [(name, module) for name, module in model.named_modules() if _saved_by(module)]
        self._statistics = RunningStatistics(model, world.everyone)
        self._before: dict[str, Tensor | None] = {}

    def begin(self) -> None:
        self._before = {
            _joined(prefix, name): _cloned(module._buffers[name])
            for prefix, module in self._owners
            for name in _saved_by(module)
        }

    def end(self, skipped: bool) -> None:
        if skipped:
            load_buffers(self._model, self._before)
        else:
            self._statistics.combine(self._before)


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that `state_dict()` would list. Calling that would make an engine gather the weights."""
    return {
        _joined(prefix, name): buffer
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name in _saved_by(module)
        if (buffer := module._buffers[name]) is not None
    }


def load_buffers(
    model: nn.Module, values: Mapping[str, Tensor | None], device: torch.device | None = None
) -> None:
    buffers = saved_buffers(model)
    for name, value in values.items():
        if value is not None and name in buffers and buffers[name].shape == value.shape:
            buffers[name].data.copy_(value)
        else:  # the model makes or resizes this one as it runs
            owner, _, attribute = name.rpartition(".")
            model.get_submodule(owner).register_buffer(attribute, None if value is None else value.to(device))


def average_buffers(model: nn.Module, world: World) -> dict[str, Tensor]:
    """The mean over the ranks; for counters and flags, the first rank's value."""
    averages = {}
    for name, buffer in saved_buffers(model).items():
        first = world.everyone.broadcast_(buffer.detach().clone(memory_format=torch.contiguous_format))
        if buffer.is_floating_point():  # averaging the differences leaves a constant exactly as it is
            first += (
                world.everyone.sum_(torch.where(buffer == first, 0, buffer - first).contiguous()) / world.size
            )
        averages[name] = first
    return averages


@contextmanager
def buffers_restored(model: nn.Module) -> Iterator[None]:
    before = {name: buffer.clone() for name, buffer in saved_buffers(model).items()}
    yield
    load_buffers(model, before)


@contextmanager
def agreed_buffers(model: nn.Module, world: World) -> Iterator[None]:
    """Equal on all ranks inside the block. Undone after it, so that evaluating does not change the run."""
    with buffers_restored(model):
        load_buffers(model, average_buffers(model, world))
        yield


def _saved_by(module: nn.Module) -> list[str]:
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _cloned(buffer: Tensor | None) -> Tensor | None:
    return None if buffer is None else buffer.detach().clone()
