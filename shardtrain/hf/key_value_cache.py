"""transformers' cache of keys and values, to which a recomputed block would add its tokens a second time."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from shardtrain.terminal import warn_once

_ASK_FOR_ONE = {"use_cache", "cache", "past_key_values"}


def train_without_cache(model: nn.Module) -> None:
    """A call that records gradients makes no cache, unless it asks for one. The config is left as it is."""
    for module in model.modules():
        if hasattr(module, "config") and hasattr(module, "base_model_prefix"):
            names = list(inspect.signature(module.forward).parameters)
            if "use_cache" in names:
                module.register_forward_pre_hook(partial(_unless_asked, names), with_kwargs=True)


def unless_cached(recomputed: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """A block's forward, which keeps its activations in a call that has a cache all the same."""
    if (cache := getattr(sys.modules.get("transformers.cache_utils"), "Cache", None)) is None:
        return recomputed

    def forward(*arguments: Any, **keywords: Any) -> Any:
        if not any(isinstance(argument, cache) for argument in (*arguments, *keywords.values())):
            return recomputed(*arguments, **keywords)
        if torch.is_grad_enabled():
            warn_once(
                "backend.activation_checkpointing: the model is called with a key-value cache, and such a "
                "call is not recomputed. If the loss does not read the cache, pass use_cache=False."
            )
        return plain(*arguments, **keywords)

    return forward


def _unless_asked(names: list[str], _module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
    is_asked = any(keywords.get(name) is not None for name in _ASK_FOR_ONE)
    is_by_position = not _ASK_FOR_ONE.isdisjoint(names[: len(arguments)])
    if is_asked or is_by_position or not torch.is_grad_enabled():
        return None
    return arguments, keywords | {"use_cache": False}
