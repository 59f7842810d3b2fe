"""Causal attention over packed samples, told where they start in place of a T×T mask."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

from shardtrain.extras import require
from shardtrain.models.autocast import autocast_dtype

IMPLEMENTATION = "shardtrain"
_CHANGE_THE_SCORES = ("softcap", "s_aux", "position_bias", "indices")
_HAS_FLASH = torch.backends.cuda.is_flash_attention_available()  # not every build has
_GROUPS_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # since torch 2.12


def sample_starts(position_ids: Tensor, shape: torch.Size) -> Tensor | None:
    """Where each sample starts in the flattened batch, and then the batch's end.

    None unless the positions count up from 0 in each sample: models read other ones differently.
    """
    if position_ids.shape != shape or position_ids.is_cuda:
        return None
    is_start = position_ids == 0
    if not (is_start[:, 0].all() and (is_start[:, 1:] | (position_ids.diff() == 1)).all()):
        return None
    return F.pad(is_start.flatten(), (0, 1), value=True).nonzero().flatten().int()


def causal_attention(
    query_BHTK: Tensor,
    key_BGTK: Tensor,
    value_BGTK: Tensor,
    starts: Tensor,
    window: int | None = None,
    scale: float | None = None,
) -> Tensor:
    """By the variable-length kernel. The result is (B, T, H, K). A `window` includes the token itself."""
    rows, heads, length, _ = query_BHTK.shape
    query, key, value = (
        x.transpose(1, 2).flatten(0, 1).to(autocast_dtype(value_BGTK))
        for x in (query_BHTK, key_BGTK, value_BGTK)
    )
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if _GROUPS_HEADS:
        options["enable_gqa"] = True
    elif (group := heads // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    mixed: Any = varlen_attn(query, key, value, starts, starts, length, length, **options)
    return mixed.unflatten(0, (rows, length))


def has_kernel(query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]
    return (
        query.is_cuda
        and _HAS_FLASH
        and autocast_dtype(value) in (torch.bfloat16, torch.float16)
        and width == value.shape[-1]
        and width % 8 == 0
        and width <= 256
        and torch.cuda.get_device_capability(query.device)[0] >= 8
    )


def heads_for_a_fused_kernel(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """In fp32, a GPU takes grouped heads only in the kernel that holds the T×T scores. This repeats them."""
    group = query.shape[-3] // key.shape[-3]
    if group == 1 or not query.is_cuda or autocast_dtype(value) != torch.float32:
        return key, value
    return key.repeat_interleave(group, -3), value.repeat_interleave(group, -3)


def dense_mask(starts: Tensor, rows: int, length: int, window: int | None = None) -> Tensor:
    """(B, 1, T, T), for where there is no kernel."""
    places = torch.arange(rows * length, dtype=starts.dtype, device=starts.device)
    sample_BT = torch.bucketize(places, starts, right=True).view(rows, length)
    mask = (sample_BT[:, None, :, None] == sample_BT[:, None, None, :]).tril()
    return mask.triu(1 - window) if window else mask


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
