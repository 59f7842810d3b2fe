"""Building a module whose parameters have no storage and whose buffers are real."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardtrain.extras import require

LARGE = 2**16  # elements


def without_weights(build: Callable[[], nn.Module]) -> nn.Module:
    """Buffers stay real, since no file holds such things as the rotary frequencies."""
    with require("accelerate", "hf").init_empty_weights():
        generator = torch.get_rng_state()
        with suppress(Exception), _LargeTensorsOnMeta():
            if not _lacks_values(model := build()):
                return model
        torch.set_rng_state(generator)  # one of those tensors was no parameter, and its values are needed
        return build()


def _lacks_values(model: nn.Module) -> bool:
    tensors = [*model.buffers(), *(value for module in model.modules() for value in vars(module).values())]
    return any(isinstance(x, Tensor) and x.is_meta and not isinstance(x, nn.Parameter) for x in tensors)


class _LargeTensorsOnMeta(TorchFunctionMode):
    """accelerate allocates a parameter before it drops the storage, and a stack of experts can take 30 GB."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_blank = func in (torch.empty, torch.zeros) and kwargs.get("device") is None
        if is_blank and (weightless := func(*args, **kwargs | {"device": "meta"})).numel() >= LARGE:
            return weightless
        return func(*args, **kwargs)
