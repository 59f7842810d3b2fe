"""Our attention, as a function that transformers' models call."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.extras import require
from shardtrain.ops.attention import causal_attention, dense_mask, has_kernel, heads_for_a_fused_kernel

IMPLEMENTATION = "shardtrain"
_CHANGE_THE_SCORES = ("softcap", "s_aux", "position_bias", "indices")


class MasklessAttention:
    """Has a model attend through this module. transformers then builds no mask, and does not wait for the
    GPU to say whether a batch is packed."""

    def __init__(self, config: Any) -> None:
        self._config = config

    @classmethod
    def of(cls, model: nn.Module) -> "MasklessAttention | None":
        if (config := getattr(model, "config", None)) is None:
            return cls(None)  # the built-in gpt needs no switching
        config = config.get_text_config()
        if config._attn_implementation != "sdpa" or not says_all_about_its_mask(model):
            return None
        _register()
        return cls(config)

    def use(self, wanted: bool) -> None:
        """It stays so after the forward pass, for the blocks that are recomputed."""
        if self._config is not None:
            self._config._attn_implementation = IMPLEMENTATION if wanted else "sdpa"


def attend_through_this_module(model: nn.Module) -> None:
    """For good, whatever the batch."""
    if (config := getattr(model, "config", None)) is not None:
        _register()
        config.get_text_config()._attn_implementation = IMPLEMENTATION


def _register() -> None:
    require("transformers", "hf").AttentionInterface.register(IMPLEMENTATION, _for_transformers)


def says_all_about_its_mask(model: Any) -> bool:
    """Whether its layers' arguments describe their mask, as they must for flash attention."""
    config = model.config.get_text_config()
    if not (model._supports_flash_attn and model._supports_attention_backend):
        return False
    if not all(map(_hands_keywords_on, _attending_blocks(model))):  # `sample_starts` travels among them
        return False
    others = ("use_bidirectional_attention", "attention_chunk_size")
    if any(getattr(config, key, None) for key in others) or not getattr(config, "is_causal", True):
        return False
    if getattr(config, "sliding_window", None):  # some leave their window to the mask all the same
        layers = {type(layer) for layer in model.modules() if getattr(layer, "is_causal", False)}
        if not all(
            "sliding_window" in repr(inspect.unwrap(cls.forward).__code__.co_consts) for cls in layers
        ):
            return False
    return True


def _attending_blocks(model: Any) -> set[type[nn.Module]]:
    return {
        type(block)
        for block in model.modules()
        if type(block).__name__ in (model._no_split_modules or ())
        and any(getattr(layer, "is_causal", False) for layer in block.modules())
    }


def _hands_keywords_on(block: type[nn.Module]) -> bool:
    return inspect.getsource(block.forward).count("**") > 1  # once to take them, and again to pass them


def _for_transformers(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    sample_starts: Tensor | None = None,
    sliding_window: int | None = None,
    split_attention: Callable[..., Tensor] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if split_attention is not None:
        others = {name: True for name in _CHANGE_THE_SCORES if options.get(name) is not None}
        if attention_mask is not None or not getattr(module, "is_causal", True):
            others["a mask of its own"] = True
        settings = sliding_window, options.get("scaling"), options.get("dropout", 0.0)
        return split_attention(query, key, value, *settings, **others), None  # its probe refuses `others`
    rows, _, length, _ = query.shape
    window = sliding_window if sliding_window and sliding_window < length else None
    if window and sample_starts is None:
        sample_starts = torch.arange(rows + 1, dtype=torch.int32, device=query.device) * length
    if sample_starts is not None and attention_mask is None:
        if has_kernel(query, value) and not options.get("dropout") and options.get("position_bias") is None:
            return causal_attention(query, key, value, sample_starts, window, options.get("scaling")), None
        attention_mask = dense_mask(sample_starts, rows, length, window)
    if attention_mask is None:  # with one, transformers does this
        key, value = heads_for_a_fused_kernel(query, key, value)
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
