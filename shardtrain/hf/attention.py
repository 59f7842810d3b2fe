"""Our attention, as a function that transformers' models call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.extras import require
from shardtrain.hf import internals
from shardtrain.hf.aux_loss import adds_only_the_usual_balance, has_extra_terms
from shardtrain.hf.dry_run import behaviour_of
from shardtrain.hf.traits import argument_names, is_no_causal_lm, runs_transformers_code, text_config
from shardtrain.ops.attention import causal_attention, dense_mask, has_kernel, heads_for_a_fused_kernel

IMPLEMENTATION = "shardtrain"
_CHANGE_THE_SCORES = ("softcap", "s_aux", "position_bias", "indices")


class MasklessAttention:
    """Has a model attend through this module. transformers then builds no mask, and does not wait for the
    GPU to say whether a batch is packed."""

    def __init__(self, config: Any) -> None:
        """`config` is of the model's text part. The built-in gpt has none, and needs no switching."""
        self._config = config
        if config is not None:
            _register(IMPLEMENTATION, _for_transformers)

    @classmethod
    def of(cls, model: nn.Module) -> "MasklessAttention | None":
        config = text_config(model)
        if config is not None and (
            internals.attention_name(config) != "sdpa" or not says_all_about_its_mask(model)
        ):
            return None
        return cls(config)

    def use(self, wanted: bool) -> None:
        """It stays so for the blocks that are recomputed, until `masks_restored` ends."""
        if self._config is not None:
            internals.set_attention_name(self._config, IMPLEMENTATION if wanted else "sdpa")


@contextmanager
def masks_restored(model: nn.Module) -> Iterator[None]:
    """Around a pass, with its backward half. Code that calls the model later may give it a mask."""
    before = None if (config := text_config(model)) is None else internals.attention_name(config)
    try:
        yield
    finally:
        if before is not None and internals.attention_name(config) == IMPLEMENTATION:
            internals.set_attention_name(config, before)


def attend_through_this_module(model: nn.Module, wrap: Callable[..., Any] | None = None) -> None:
    """For good, so only for a copy. `wrap` is called in its place, with the function and its arguments."""
    if (config := text_config(model)) is not None:
        name = f"{IMPLEMENTATION}-{wrap.__name__}" if wrap else IMPLEMENTATION
        _register(name, partial(wrap, _for_transformers) if wrap else _for_transformers)
        internals.set_attention_name(config, name)


def _register(name: str, function: Callable[..., Any]) -> None:
    require("transformers", "hf").AttentionInterface.register(name, function)


def says_all_about_its_mask(model: Any) -> bool:
    """Whether its layers' arguments describe their mask, as they must for flash attention."""
    config = model.config.get_text_config()
    if getattr(config, "use_bidirectional_attention", None) or not getattr(config, "is_causal", True):
        return False
    return internals.takes_attention_functions(model) and behaviour_of(model).describes_masks


def why_not_splittable(model: Any) -> str | None:
    """Why the model's sequences cannot be split between ranks, as far as that shows without weights."""
    kind = type(model).__name__
    if not runs_transformers_code(model) or is_no_causal_lm(model):
        return f"it splits the built-in gpt and transformers' causal language models, not {kind}"
    config, decoder = model.config.get_text_config(), model.get_decoder()
    for name, module in decoder.named_modules():
        if isinstance(module, nn.RNNBase) or (isinstance(module, nn.Conv1d) and module.kernel_size != (1,)):
            return f"{kind} mixes tokens outside attention, in {name} ({type(module).__name__})"
        if getattr(module, "layerdrop", 0):
            return "each rank would drop other layers. Set the model's layerdrop to 0"
    if not says_all_about_its_mask(model) or "position_ids" not in argument_names(model):
        return f"{kind} attends in a way of its own, which cannot be split"
    if getattr(config, "attn_logit_softcapping", None):
        return f"{kind} caps its attention scores, which split attention does not"
    if has_extra_terms(model) and not adds_only_the_usual_balance(model):
        return f"{kind} adds a term to its loss that cannot be summed over slices. Turn it off"
    return None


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
