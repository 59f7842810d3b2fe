"""`activation_checkpointing`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from shardtrain.hf.internals import GROUPED_PRODUCT

Contexts = tuple[AbstractContextManager[Any], AbstractContextManager[Any]]  # of the call, and of its repeat

# What `selective` keeps. Not `bmm`: in unfused attention, that is the T×T scores.
COSTLY = frozenset(
    {
        "aten::mm",
        "aten::addmm",
        "aten::convolution",
        "aten::_grouped_mm",
        GROUPED_PRODUCT,
        "aten::_scaled_dot_product_cudnn_attention",
        "aten::_scaled_dot_product_efficient_attention",
        "aten::_scaled_dot_product_flash_attention",
        "aten::_scaled_dot_product_flash_attention_for_cpu",
        "torch_attn::_varlen_attn",
    }
)


def recomputed(forward: Callable[..., Any], block: nn.Module, selective: bool = False) -> Callable[..., Any]:
    """`forward`, keeping only its inputs for the backward pass. If `selective`, its costly products too."""
    contexts: Callable[[], Contexts] | None = _keeping_products if selective else None
    if any(isinstance(module, nn.modules.batchnorm._NormBase) for module in block.modules()):
        contexts = _keeping_statistics(block, contexts)
    options: dict[str, Any] = {"context_fn": contexts} if contexts else {}
    return partial(checkpoint, forward, use_reentrant=False, **options)


def _policy(_context: Any, operator: Any, *arguments: Any, **options: Any) -> CheckpointPolicy:
    if operator.name() not in COSTLY:
        return CheckpointPolicy.PREFER_RECOMPUTE
    # Skipping attention's draws would shift those after them, and so give the repeat other masks.
    given = dict(zip((each.name for each in operator._schema.arguments), arguments, strict=False)) | options
    return CheckpointPolicy.PREFER_RECOMPUTE if given.get("dropout_p") else CheckpointPolicy.MUST_SAVE


def _keeping_products() -> Contexts:
    keeping, reusing = create_selective_checkpoint_contexts(_policy)
    return keeping, _UnlessOverwritten(reusing)


class _UnlessOverwritten(TorchDispatchMode):
    """Computes a kept product again if the block wrote to it, as an in-place ReLU does. torch would raise."""

    def __init__(self, reusing: TorchDispatchMode) -> None:
        super().__init__()
        self._reusing = reusing

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._reusing.__torch_dispatch__(operator, types, args, kwargs)
        except RuntimeError as error:
            if "has been mutated" not in str(error):
                raise
        return operator(*args, **(kwargs or {}))


def _keeping_statistics(block: nn.Module, inner: Callable[[], Contexts] | None) -> Callable[[], Contexts]:
    """Running statistics must not count a micro-batch again when it is recomputed."""

    def contexts() -> Contexts:
        if torch.compiler.is_compiling():  # a graph writes them once, and takes no other kind of context
            return inner() if inner else create_selective_checkpoint_contexts([])
        call, repeat = inner() if inner else (nullcontext(), nullcontext())
        return call, _KeepBuffers(block, repeat)

    return contexts


class _KeepBuffers:
    def __init__(self, block: nn.Module, inner: AbstractContextManager[Any]) -> None:
        self._block, self._inner = block, inner

    def __enter__(self) -> None:
        self._kept = [(buffer, buffer.clone()) for buffer in self._block.buffers()]
        self._inner.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._inner.__exit__(*error)
        for buffer, value in self._kept:
            buffer.data.copy_(value)
