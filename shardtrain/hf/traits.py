"""What can be told of a model from its classes and its config. `dry_run` finds what they do not say."""

import inspect
from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import Any

from torch import Tensor, nn

from shardtrain.hf.internals import adapts_a_parameter

_KNOWN_CODE = ("torch.nn.", "transformers.", "peft.tuners.lora.", "shardtrain.")
_HAVE_SCORES = ("full_attention", "sliding_attention", "chunked_attention", "attention", "hybrid")


def without_peft(model: Any) -> Any:
    """peft's wrapper hands its arguments on to the model inside."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def without_adapters(layer: Any) -> Any:
    """The layer inside peft's adapters, if it has any."""
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer


def is_transformers_class(model: nn.Module) -> bool:
    """False for any subclass, and for code that came with the weights."""
    return type(model).__module__.startswith("transformers.models.")


def runs_transformers_code(model: nn.Module) -> bool:
    """False for a subclass with a `forward` of its own, and for code that came with the weights."""
    return type(model).forward.__module__.startswith("transformers.")


def is_no_causal_lm(model: Any) -> bool:
    if not any(cls.__module__.startswith("transformers.models.") for cls in type(model).__mro__):
        return False
    return not model.can_generate() or is_encoder_decoder(model)


def is_encoder_decoder(model: nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def has_one_output(model: nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "num_labels", None) == 1


def is_unaltered(model: nn.Module) -> bool:
    """A factory may have put layers or hooks of its own into a model that it took from transformers."""
    return all(
        type(part).__module__.startswith(_KNOWN_CODE) and not has_hooks(part) for part in model.modules()
    )


def is_library_code(module: nn.Module) -> bool:
    return type(module).__module__.startswith(("torch.", "transformers."))


def has_own_modes(model: nn.Module) -> bool:
    """Whether `train` or `eval` runs code that is not known."""
    switches = {getattr(type(module), name) for module in model.modules() for name in ("train", "eval")}
    return not all(switch.__module__.startswith(_KNOWN_CODE) for switch in switches)


def parameter_adapters(model: nn.Module) -> list[Any]:
    return list(filter(adapts_a_parameter, model.modules()))


def stacked_weights(experts: nn.Module) -> dict[str, Tensor]:
    names = "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"
    return {name: getattr(experts, name) for name in names}


def chosen_share(layer: nn.Module, experts: Any) -> float:
    """Of its experts, for a token. The layer, its router or its config says how many."""
    places = [
        part for module in (layer, *layer.children()) for part in (module, getattr(module, "config", None))
    ]
    said = (getattr(place, key, None) for place in places for key in ("top_k", "num_experts_per_tok"))
    chosen = next((count for count in said if isinstance(count, int)), None)
    is_list = isinstance(experts, nn.ModuleList | nn.ModuleDict)
    count = len(experts) if is_list else next((len(p) for p in experts.parameters() if p.ndim == 3), None)
    return min(1.0, chosen / count) if chosen and count else 1.0


def layer_configs(config: Any) -> list[Any]:
    """Gemma 4's differ from layer to layer, and the whole config then refuses to give such a setting."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] * getattr(config, "num_hidden_layers", 0)


def head_width(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", None) or 1
    return getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // heads


def attention_widths(model: nn.Module) -> Iterator[tuple[int | None, int]]:
    """For each layer that attends: its window, and the width of its queries plus that of its values."""
    config = text_config(model)
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    for kind, layer in zip(kinds or repeat("sliding_attention"), layer_configs(config), strict=False):
        if (
            kind in _HAVE_SCORES
            and isinstance(heads := getattr(layer, "num_attention_heads", None), int)
            and heads
        ):
            queries, values = (
                getattr(layer, key, None) or head_width(layer) for key in ("qk_head_dim", "v_head_dim")
            )
            window = getattr(layer, "sliding_window", None) or getattr(layer, "attention_chunk_size", None)
            is_windowed = kind in ("sliding_attention", "chunked_attention")
            yield window if is_windowed else None, heads * (queries + values)


def output_head(model: Any) -> nn.Module | None:
    """The layer that gives a language model's logits."""
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def tensor_plan(model: nn.Module) -> Mapping[str, str]:
    """The style in which it says that the modules matching each pattern can be split."""
    return getattr(model, "tp_plan", None) or {}


def forgotten_by_plans(parent: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Some of transformers' tensor plans forget an activation that learns, or the norm of each head."""
    for key, child in parent.named_children():
        shapes = [parameter.shape for parameter in child.parameters()]
        is_per_head = key in ("q_norm", "k_norm") and shapes == [(getattr(parent, "head_dim", None),)]
        if is_per_head or (key == "act_fn" and shapes):
            yield key, child


def is_attention(module: nn.Module) -> bool:
    return "attention" in type(module).__name__.lower()


def heads_in(projection: nn.Linear, parent: nn.Module, model: nn.Module) -> int | None:
    """How many attention heads its outputs make. None unless `parent` is an attention of transformers."""
    if (config := text_config(model)) is None or not is_attention(parent):
        return None
    if isinstance(width := getattr(parent, "head_dim", None), int) and projection.out_features % width == 0:
        return projection.out_features // width
    return config.num_attention_heads


def scales_with_length(module: nn.Module) -> bool:
    """True for a rotary embedding that chooses its frequencies by the largest position that it is given."""
    return any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope"))


def has_dropout(model: nn.Module) -> bool:
    rates = [getattr(m, key, 0) for m in model.modules() for key in ("dropout", "attention_dropout")]
    rates += [m.p for m in model.modules() if isinstance(m, nn.modules.dropout._DropoutNd)]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def may_drop_attention(model: nn.Module) -> bool:
    layers = [layer for layer in model.modules() if hasattr(layer, "is_causal")]
    rates = [value for layer in layers for key, value in vars(layer).items() if "drop" in key]
    rates += [part.p for layer in layers for part in layer.children() if isinstance(part, nn.Dropout)]
    return any(rates)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def text_config(model: nn.Module) -> Any:
    """transformers' config of the model's text part. None for any other model."""
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else None


def without_cache(model: nn.Module) -> dict[str, bool]:
    """The arguments with which a decoder keeps no keys and values for a next token."""
    config = text_config(model) or getattr(model, "config", None)
    return {"use_cache": False} if hasattr(config, "use_cache") else {}


def argument_names(model: nn.Module) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def first_argument(model: nn.Module) -> str | None:
    return next(iter(inspect.signature(model.forward).parameters), None)
