"""`activation_checkpointing`."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint


def recomputed(forward: Callable[..., Any], block: nn.Module) -> Callable[..., Any]:
    has_statistics = any(isinstance(module, nn.modules.batchnorm._NormBase) for module in block.modules())
    contexts: dict[str, Any] = (
        {"context_fn": lambda: (nullcontext(), _KeepBuffers(block))} if has_statistics else {}
    )
    return partial(checkpoint, forward, use_reentrant=False, **contexts)


class _KeepBuffers:
    """Running statistics must not count a micro-batch again when it is recomputed."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block

    def __enter__(self) -> None:
        self._kept = [(buffer, buffer.clone()) for buffer in self._block.buffers()]

    def __exit__(self, *_: object) -> None:
        for buffer, value in self._kept:
            buffer.data.copy_(value)
