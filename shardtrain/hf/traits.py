"""What can be told of a model from its classes."""

import inspect
from typing import Any

from torch import nn

from shardtrain.hf.internals import adapts_a_parameter

_KNOWN_CODE = ("torch.nn.", "transformers.", "peft.tuners.lora.", "shardtrain.")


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
    return not model.can_generate() or getattr(model.config, "is_encoder_decoder", False)


def is_unaltered(model: nn.Module) -> bool:
    """A factory may have put layers or hooks of its own into a model that it took from transformers."""
    return all(
        type(part).__module__.startswith(_KNOWN_CODE) and not has_hooks(part) for part in model.modules()
    )


def is_library_code(module: nn.Module) -> bool:
    return type(module).__module__.startswith(("torch.", "transformers."))


def parameter_adapters(model: nn.Module) -> list[Any]:
    return list(filter(adapts_a_parameter, model.modules()))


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
