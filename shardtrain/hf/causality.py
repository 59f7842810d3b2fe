"""Whether a model that is to predict the next token can already see it."""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from shardtrain.extras import require
from shardtrain.weights.blueprint import assign
from shardtrain.weights.weightless import without_weights

_MOST_TRIED = 2**27  # parameters
_TOKENS = 8


def sees_later_tokens(model: Any) -> bool:
    """By what its attention layers declare. Where they declare nothing, by trying."""
    text = model.config.get_text_config()
    if getattr(text, "is_causal", True) is False:
        return True
    is_decoder = getattr(text, "is_decoder", False) or getattr(text, "causal", False)
    layers = [layer for layer in model.modules() if getattr(layer, "config", text) is text]
    if declared := [layer.is_causal for layer in layers if hasattr(layer, "is_causal")]:
        return not is_decoder and not any(declared)
    # Its code may fail in any way.
    with suppress(Exception), torch.random.fork_rng(devices=[]), torch.no_grad():
        if (tried := _first_layers(model)) is not None:
            ids = torch.arange(_TOKENS)[None] + 3
            whole, start = (tried(part, use_cache=False).logits for part in (ids, ids[:, : _TOKENS // 2]))
            return bool((whole[:, : _TOKENS // 2] - start).abs().max() > 1e-3 * start.std())
    return not is_decoder and type(model.config) in require("transformers", "hf").MODEL_FOR_MASKED_LM_MAPPING


def _first_layers(model: Any) -> nn.Module | None:
    """A copy with one layer of each stack, and random weights. None if even that is large."""
    twin = without_weights(lambda: type(model)(copy.deepcopy(model.config)))
    for stack in [module for module in twin.modules() if isinstance(module, nn.ModuleList)]:
        del stack[1:]
    if sum(parameter.numel() for parameter in twin.parameters()) > _MOST_TRIED:
        return None
    torch.default_generator.manual_seed(0)
    for parameter in twin.parameters():
        is_matrix = parameter.ndim > 1
        assign(parameter, torch.randn(parameter.shape) / (parameter.shape[-1] ** 0.5 if is_matrix else 1))
    return twin.eval()
