"""What the trainer may ask of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cache
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from shardtrain.terminal import log

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]
Sum = Tensor | float


class Loss(NamedTuple):
    """A step minimises the sum of the totals over the sum of the counts, across all passes and ranks."""

    total: Tensor
    units: Sum  # the count: how many tokens, boxes or samples `total` sums
    metrics: Mapping[str, tuple[Sum, Sum]] = MappingProxyType({})  # other totals and counts, for the log


class Forward(NamedTuple):
    """What an engine may assume of the model's forward pass."""

    is_fixed: bool = False  # it runs the same modules in the same order, whatever the batch
    self_contained: tuple[nn.Module, ...] = ()  # besides blocks: their weights are read only in their calls


class Task(ABC):
    def __init__(self, model: nn.Module) -> None:
        self.model: Any = model

    @abstractmethod
    def loss(self, batch: Any, samples: int) -> Loss:
        """Every rank must return the same names of metrics."""

    def accepts(self, batch: Any) -> bool:
        return True

    def tune(self, device: torch.device, compiler: Compiler) -> Forward:
        """Switch to quicker ways to the same loss, before an engine takes the model. `verify` does not."""
        return Forward()

    def to_device(self, batch: Any, device: torch.device) -> Any:
        return batch if device.type == "cpu" else tree_map(lambda leaf: _move(leaf, device), batch)


def tokens_in(batch: Any) -> int:
    return batch["input_ids"].numel() if isinstance(batch, Mapping) and "input_ids" in batch else 0


def logits_of(output: Any) -> Any:
    return output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)


def warn_of_unused_losses(output: Any) -> None:
    for name in output if isinstance(output, Mapping) else ():
        if str(name).endswith("loss") and getattr(output[name], "requires_grad", False):
            warn_once(
                f"model: it returns `{name}`, which the default loss leaves out. For that, give model.loss."
            )


@cache
def warn_once(message: str) -> None:
    log.warning(message)


def _move(leaf: Any, device: torch.device) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.to(device, non_blocking=True)
    return leaf.to(device) if hasattr(leaf, "to") else leaf
