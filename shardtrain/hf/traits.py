"""What can be told of a model from its classes."""

import inspect
from typing import Any

from torch import nn

_KNOWN_CODE = ("torch.nn.", "transformers.", "peft.tuners.lora.", "shardtrain.")


def without_peft(model: Any) -> Any:
    """peft's wrapper hands its arguments on to the model inside."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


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


def is_stacked_experts(module: nn.Module) -> bool:
    """By transformers' interface: stacked weights, and tokens that come with their choices."""
    return hasattr(module, "has_gate") and hasattr(module, "_apply_gate")


def parameter_adapters(model: nn.Module) -> list[Any]:
    """peft's adapters of stacked experts and routers, which rebuild the layer's weight in each call."""
    return [module for module in model.modules() if hasattr(module, "parameter_name")]


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def without_cache(model: nn.Module) -> dict[str, bool]:
    """The arguments with which a decoder keeps no keys and values for a next token."""
    config: Any = getattr(model, "config", None)
    text = config.get_text_config() if hasattr(config, "get_text_config") else config
    return {"use_cache": False} if hasattr(text, "use_cache") else {}


def argument_names(model: nn.Module) -> set[str]:
    return set(inspect.signature(model.forward).parameters)
