"""Buffers, which a forward pass may write to, such as BatchNorm's running statistics."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.config.files.document import dotted
from shardtrain.distributed.world import Group, World
from shardtrain.hf.traits import is_library_code

_STATISTICS, _PASSES = ("running_mean", "running_var"), "num_batches_tracked"


class StepBuffers:
    """Makes what a step writes to buffers and extra state count once, on every rank, or not at all."""

    def __init__(self, model: nn.Module, ranks: Group) -> None:
        self._slots = [
            (dotted(prefix, name), module, name)
            for prefix, module in model.named_modules()
            for name in writable_buffers(module)
        ]
        self._stateful = list(with_extra_state(model).values())
        self._statistics, self._ranks = RunningStatistics(model, ranks), ranks
        self._copied: list[tuple[str, nn.Module, str]] = []
        self._are_resized = False  # as an observer of quantization-aware training resizes its own
        self._before: dict[str, Tensor | None] = {}
        self._states: list[Any] = []

    def copy_from_first_rank(self, keys: set[str]) -> None:
        """After every step from now on. For buffers that only its passes write to."""
        self._copied = [slot for slot in self._slots if slot[0] in keys]
        self._are_resized = bool(keys) and len(set(self._ranks.gather(self._shapes()))) > 1

    def begin(self) -> None:
        self._before = {key: _cloned(module._buffers[name]) for key, module, name in self._slots}
        self._states = [copy.deepcopy(module.get_extra_state()) for module in self._stateful]

    def end(self, skipped: bool) -> None:
        if skipped:
            self.rewind()
            return
        self._statistics.combine(self._before)
        shapes = self._ranks.gather(self._shapes())[0] if self._are_resized else self._shapes()
        for (_, module, name), shape in zip(self._copied, shapes, strict=True):
            own = getattr(module, name).detach().contiguous()
            room = own if own.shape == shape else own.new_empty(shape)
            _put_back(module, name, self._ranks.broadcast_(room))

    def rewind(self) -> None:
        """To how the step began."""
        for key, module, name in self._slots:
            _put_back(module, name, _cloned(self._before[key]))
        for module, state in zip(self._stateful, self._states, strict=True):
            module.set_extra_state(copy.deepcopy(state))

    def _shapes(self) -> tuple[torch.Size, ...]:
        return tuple(getattr(module, name).shape for _, module, name in self._copied)


def writable_buffers(module: nn.Module) -> list[str]:
    """What a library does not save is a cache, such as a mask or rotary frequencies, and may be large."""
    return _saved_by(module) if is_library_code(module) else list(module._buffers)


def batch_norms(model: nn.Module) -> dict[str, Any]:
    """Those that keep statistics of their own rank's passes, by the prefix of their buffers' names."""
    return {
        f"{name}." if name else "": module
        for name, module in model.named_modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm)
        and not isinstance(module, nn.SyncBatchNorm)
        and all(getattr(module, buffer) is not None for buffer in (*_STATISTICS, _PASSES))
    }


class RunningStatistics:
    """BatchNorm's statistics as one process would have them, which saw every rank's passes in turn.

    A pass turns a statistic r into (1 - m) r + m s. So a rank's n passes turn it into a r + b, with
    a = (1 - m)^n, and the ranks' maps can be chained in their order, which is the order of the samples.
    """

    def __init__(self, model: nn.Module, ranks: Group) -> None:
        self._ranks, self._layers = ranks, batch_norms(model) if ranks.size > 1 else {}
        if not self._layers:
            return
        layers = list(self._layers.values())
        widths = torch.tensor([2 * len(layer.running_mean) for layer in layers])
        layer_S = torch.arange(len(layers)).repeat_interleave(widths)
        # With no momentum, a layer keeps the plain mean of all its passes.
        decays = [torch.nan if layer.momentum is None else 1 - layer.momentum for layer in layers]
        device = layers[0].running_mean.device
        self._layer_S = layer_S.to(device)
        self._decay_S = torch.tensor(decays, dtype=torch.float64)[layer_S].to(device)
        self._is_plain_S = self._decay_S.isnan()

    def combine(self, before: Mapping[str, Any]) -> None:
        """`before`: the buffers as they were when the step began. S counts statistics, L layers, R ranks."""
        if not self._layers:
            return
        names = [prefix + name for prefix in self._layers for name in _STATISTICS]
        statistics = [getattr(layer, name) for layer in self._layers.values() for name in _STATISTICS]
        counters = [getattr(layer, _PASSES) for layer in self._layers.values()]
        old_S = torch.cat([before[name] for name in names]).double()
        old_passes_L = torch.stack([before[prefix + _PASSES] for prefix in self._layers])
        new_S, passes_L = torch.cat(statistics).double(), torch.stack(counters) - old_passes_L
        passes_S, seen_S = passes_L[self._layer_S], old_passes_L[self._layer_S]
        decay_S, is_plain_S = self._decay_S, self._is_plain_S
        # Each rank works out its own b: after a checkpoint of the first release, their r differ.
        added_S = torch.where(
            is_plain_S, (seen_S + passes_S) * new_S - seen_S * old_S, new_S - decay_S**passes_S * old_S
        )
        gathered = self._ranks.concatenate(torch.cat([added_S, passes_L.double()])).view(self._ranks.size, -1)
        added_RS, passes_RL = gathered.split([len(old_S), len(counters)], dim=1)

        passes_RS = passes_RL[:, self._layer_S]
        all_passes_S = passes_RS.sum(0)
        later_RS = all_passes_S - passes_RS.cumsum(0)
        moving_S = decay_S**all_passes_S * old_S + (decay_S**later_RS * added_RS).sum(0)
        plain_S = old_S + (added_RS.sum(0) - all_passes_S * old_S) / (seen_S + all_passes_S).clamp(min=1)
        combined_S = torch.where(is_plain_S, plain_S, moving_S)

        torch._foreach_copy_(statistics, combined_S.float().split([len(each) for each in statistics]))
        torch._foreach_copy_(counters, (old_passes_L + passes_RL.sum(0).long()).unbind())


def with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    """Modules that add to `state_dict()` through `get_extra_state`, by its key there."""
    return {
        dotted(name, "_extra_state"): module
        for name, module in model.named_modules(remove_duplicate=False)
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that `state_dict()` would list. Calling that would make an engine gather the weights."""
    return {
        dotted(prefix, name): buffer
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


def uses_batch_statistics(model: nn.Module) -> bool:
    return any(isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training for m in model.modules())


@contextmanager
def written_buffers(model: nn.Module) -> Iterator[set[str]]:
    """A set that, after the block, names the buffers that changed in it."""
    before = {name: buffer.detach().clone() for name, buffer in _unaccounted_buffers(model).items()}
    written: set[str] = set()
    yield written
    written |= {
        name for name, now in _unaccounted_buffers(model).items() if not _equal(now, before.get(name))
    }


def _unaccounted_buffers(model: nn.Module) -> dict[str, Tensor]:
    """BatchNorm's are combined exactly. One that is not saved is a cache, such as rotary frequencies."""
    combined = {buffer for layer in batch_norms(model).values() for buffer in layer.buffers(recurse=False)}
    return {name: buffer for name, buffer in saved_buffers(model).items() if buffer not in combined}


def _equal(buffer: Tensor, other: Tensor | None) -> bool:
    return other is not None and buffer.shape == other.shape and buffer.allclose(other, 0, 0, equal_nan=True)


def _put_back(module: nn.Module, name: str, value: Tensor | None) -> None:
    buffer = module._buffers.get(name)
    if value is not None and buffer is not None and buffer.shape == value.shape:
        buffer.data.copy_(value)
    else:  # the model makes or resizes this one as it runs
        module.register_buffer(name, value, persistent=name not in module._non_persistent_buffers_set)


def _saved_by(module: nn.Module) -> list[str]:
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def _cloned(buffer: Tensor | None) -> Tensor | None:
    return None if buffer is None else buffer.detach().clone()
