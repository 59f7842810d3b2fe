"""`activation_checkpointing`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from shardtrain.hf.internals import GROUPED_PRODUCT
from shardtrain.hf.traits import is_library_code
from shardtrain.models.buffers import writable_buffers
from shardtrain.transforms import patched

Contexts = tuple[AbstractContextManager[Any], AbstractContextManager[Any]]  # of the call, and of its repeat
_CACHE_ABOVE = 2**16  # elements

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
    if any(map(writable_buffers, block.modules())):
        stateful = [
            module for module in block.modules() if writable_buffers(module) or not is_library_code(module)
        ]
        contexts = _from_the_same_state(stateful, contexts)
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


def _from_the_same_state(
    modules: list[nn.Module], inner: Callable[[], Contexts] | None
) -> Callable[[], Contexts]:
    """A repeat must compute what the call did, and a micro-batch must not count twice in any statistics."""

    def contexts() -> Contexts:
        if torch.compiler.is_compiling():  # a graph writes them once, and takes no other kind of context
            return inner() if inner else create_selective_checkpoint_contexts([])
        call, repeat = inner() if inner else (nullcontext(), nullcontext())
        return call, _Rewound(modules if torch.is_grad_enabled() else [], repeat)

    return contexts


class _Rewound:
    """Inside, the modules have copies of the buffers, flags and counters that they had when this was made."""

    def __init__(self, modules: list[nn.Module], inner: AbstractContextManager[Any]) -> None:
        self._inner, self._stack = inner, ExitStack()
        self._earlier = {module: _copied(module, vars(module)) for module in modules}

    def __enter__(self) -> None:
        for module, state in self._earlier.items():
            for name, value in _copied(module, state).items():  # a second derivative repeats the block again
                self._stack.enter_context(patched(module, name, value))
        self._stack.enter_context(self._inner)

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)


def _copied(module: nn.Module, attributes: dict[str, Any]) -> dict[str, Any]:
    """The buffers, flags and counters among a module's attributes, as they are or once were."""

    def is_cache(name: str, buffer: Tensor) -> bool:  # which a model replaces, and does not write to
        return name in module._non_persistent_buffers_set and buffer.numel() > _CACHE_ABOVE

    buffers = {
        name: x if x is None or is_cache(name, x) else x.clone() for name, x in attributes["_buffers"].items()
    }
    return {name: x for name, x in attributes.items() if isinstance(x, int | float)} | {"_buffers": buffers}
