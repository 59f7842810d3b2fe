"""The memory of a pass, found by running it on tensors that have a shape but no storage."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from shardtrain.backends.objective import Objective
from shardtrain.sizing.splits import Traffic, without_other_ranks


@dataclass(frozen=True)
class Activations:
    fixed: int
    per_sample: int
    sent: int = 0  # in a pass of the first size, to the ranks that split it

    def at(self, micro_batch_size: int) -> int:
        return self.fixed + self.per_sample * micro_batch_size


def estimate_activations(
    objective: Objective,
    batch_of: Callable[[int], Any],
    sizes: list[int],
    traffic: Traffic,
    weights: torch.dtype,
) -> Activations:
    """A line through the peaks at one or two micro-batch sizes. It uses up the model."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with mode:
        _replace_parameters(objective, weights)
    peaks, sent = [], []
    for samples in sizes:
        batch = tree_map_only(Tensor, mode.from_tensor, batch_of(samples))
        traffic.sent = 0
        with mode, without_other_ranks(), _PeakBytes(list(objective.parameters())) as meter:
            objective(batch, samples, 1.0)[0].backward()
        peaks.append(meter.peak)
        sent.append(int(traffic.sent))
    per_sample = max(1, (peaks[-1] - peaks[0]) // max(1, sizes[-1] - sizes[0]))
    return Activations(peaks[0] - per_sample * sizes[0], per_sample, sent[0])


def _replace_parameters(model: nn.Module, dtype: torch.dtype) -> None:
    stand_ins = {
        p: nn.Parameter(torch.empty(p.shape, dtype=dtype), p.requires_grad) for p in model.parameters()
    }
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, stand_ins[parameter])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
    for parameter in stand_ins.values():
        if parameter.requires_grad:  # gradients are counted apart
            parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))


class _PeakBytes(TorchDispatchMode):
    def __init__(self, existing: list[nn.Parameter]) -> None:
        super().__init__()
        self.peak = self._live = 0
        self._seen = weakref.WeakSet(tensor.untyped_storage() for tensor in existing)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and (storage := tensor.untyped_storage()) not in self._seen:
                self._seen.add(storage)
                self._live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self._live)
        return result

    def _free(self, size: int) -> None:
        self._live -= size
