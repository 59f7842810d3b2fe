"""Buffers, which a forward pass may write to, such as BatchNorm's running statistics."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.distributed.world import Group, World
from shardtrain.hf.traits import is_library_code
from shardtrain.models.batch_norm import RunningStatistics


class StepBuffers:
    """Makes what a step writes to buffers and extra state count once, on every rank, or not at all."""

    def __init__(self, model: nn.Module, ranks: Group) -> None:
        # What a library does not save is a cache, such as a mask or rotary frequencies, and may be large.
        self._slots = [
            (_joined(prefix, name), module, name)
            for prefix, module in model.named_modules()
            for name in (_saved_by(module) if is_library_code(module) else module._buffers)
        ]
        self._stateful = list(with_extra_state(model).values())
        self._statistics, self._ranks = RunningStatistics(model, ranks), ranks
        self._copied: list[tuple[str, nn.Module, str]] = []
        self._before: dict[str, Tensor | None] = {}
        self._states: list[Any] = []

    def copy_from_first_rank(self, keys: set[str]) -> None:
        """After every step from now on. For buffers that only its passes write to."""
        self._copied = [slot for slot in self._slots if slot[0] in keys]

    def begin(self) -> None:
        self._before = {key: _cloned(module._buffers[name]) for key, module, name in self._slots}
        self._states = [copy.deepcopy(module.get_extra_state()) for module in self._stateful]

    def end(self, skipped: bool) -> None:
        if skipped:
            self.rewind()
            return
        self._statistics.combine(self._before)
        for _, module, name in self._copied:
            _put_back(module, name, self._ranks.broadcast_(getattr(module, name).detach().contiguous()))

    def rewind(self) -> None:
        """To how the step began."""
        for key, module, name in self._slots:
            _put_back(module, name, _cloned(self._before[key]))
        for module, state in zip(self._stateful, self._states, strict=True):
            module.set_extra_state(copy.deepcopy(state))


def with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    """Modules that add to `state_dict()` through `get_extra_state`, by its key there."""
    return {
        _joined(name, "_extra_state"): module
        for name, module in model.named_modules(remove_duplicate=False)
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that `state_dict()` would list. Calling that would make an engine gather the weights."""
    return {
        _joined(prefix, name): buffer
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name in _saved_by(module)
        if (buffer := module._buffers[name]) is not None
    }


def load_buffers(model: nn.Module, values: Mapping[str, Tensor], device: torch.device | None = None) -> None:
    for key, value in values.items():
        owner, _, name = key.rpartition(".")
        _put_back(model.get_submodule(owner), name, value.to(device))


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


def _put_back(module: nn.Module, name: str, value: Tensor | None) -> None:
    buffer = module._buffers.get(name)
    if value is not None and buffer is not None and buffer.shape == value.shape:
        buffer.data.copy_(value)
    else:  # the model makes or resizes this one as it runs
        module.register_buffer(name, value, persistent=name not in module._non_persistent_buffers_set)


def _saved_by(module: nn.Module) -> list[str]:
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _cloned(buffer: Tensor | None) -> Tensor | None:
    return None if buffer is None else buffer.detach().clone()
