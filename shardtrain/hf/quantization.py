"""Which of a model's weights are held in 4 bits, and the layers that compute with those."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardtrain.errors import UserError
from shardtrain.hf import internals
from shardtrain.hf.files import fetch
from shardtrain.hf.traits import parameter_adapters, stacked_weights, without_adapters
from shardtrain.ops.four_bit import Packing, dequantize, linear
from shardtrain.transforms import patched
from shardtrain.weights.four_bit import Quantization
from shardtrain.weights.prequantized import format_of, settings_of

PACKED = "_4bit"  # ends the name of a packed parameter


def stored_format(source: str) -> str | None:
    """How its files are quantized, if they are. It refuses what cannot be read, by the config alone."""
    path = fetch(source, "config.json")
    if not (settings := settings_of(json.loads(path.read_bytes())) if path else {}):
        return None
    if (found := format_of(settings)) is None:
        method = "bitsandbytes, in 8 bits" if settings.get("load_in_8bit") else settings.get("quant_method")
        raise UserError(
            f"model.hf: {source} is quantized with {method or 'an unknown method'}, which cannot be read. "
            "bitsandbytes' 4 bits, fp8 and mxfp4 can. Name the unquantized model; to train it in 4 bits, "
            "set model.lora and model.quantize: nf4."
        )
    return found


def quantizable(model: Any, kind: str) -> dict[str, Quantization]:
    """The weights that transformers has bitsandbytes quantize, and stacked experts. Not the head."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    kept = internals.kept_in_fp32(model, torch.float16) if hasattr(model, "base_model_prefix") else ()
    chosen = {
        weight: Quantization(kind, transposed)
        for module in model.modules()
        if module is not head
        for weight, transposed in _matrices(module)
        if uses[weight] == 1
    }
    return {
        name: chosen[weight]
        for name, weight in model.named_parameters()
        if weight in chosen and not any(re.search(pattern.replace("*", ".*"), name) for pattern in kept)
    }


def _matrices(module: Any) -> Iterator[tuple[Tensor, bool]]:
    if type(module) is nn.Linear or is_conv1d(type(module)):
        yield module.weight, is_conv1d(type(module))
    elif internals.is_stacked_experts(module):
        yield from ((weight, False) for weight in stacked_weights(module).values())


def is_conv1d(kind: type) -> bool:
    """GPT-2's linear layer, whose weight is inputs × outputs."""
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def pack_layers(
    model: nn.Module, chosen: Mapping[str, Quantization], shapes: Mapping[str, torch.Size], dtype: torch.dtype
) -> None:
    """Puts a weightless packed parameter of these `shapes` in the place of each chosen one.

    The layers become subclasses, in which the weight's old name gives it dequantized. So code that reads it,
    as DoRA and the experts do, works as it is.
    """
    for name, how in chosen.items():
        path, _, key = name.rpartition(".")
        layer: Any = model.get_submodule(path)
        shape = tuple(layer._parameters.pop(key).shape)
        rows = torch.empty(shapes[name], dtype=torch.uint8, device="meta")
        layer.register_parameter(key + PACKED, nn.Parameter(rows, requires_grad=False))
        setattr(layer, f"{key}_packing", Packing(shape[::-1] if how.transposed else shape, how.kind, dtype))
        is_linear = key == "weight"
        layer.__class__ = _subclass(layer.__class__, _linear if is_linear else None, key, how.transposed)
    for layer in model.modules():
        if internals.adapts_a_parameter(layer):
            if hasattr(without_adapters(layer), layer.parameter_name + PACKED):
                layer.__class__ = _subclass(layer.__class__, _adapted_experts)
        elif internals.is_plain_lora(layer) and hasattr(without_adapters(layer), f"weight{PACKED}"):
            layer.__class__ = _subclass(layer.__class__, _adapted_linear)


def weight_keepers(model: nn.Module) -> list[nn.Module]:
    """The layers whose graph would keep a dequantized weight until the backward pass."""
    inner = {part for adapter in parameter_adapters(model) for part in adapter.children()}
    return [
        layer
        for layer in model.modules()
        if layer not in inner and any(key.endswith(PACKED) for key in without_adapters(layer)._parameters)
        if internals.is_stacked_experts(without_adapters(layer)) or internals.is_dora(layer)
    ]


@cache  # layers of one class share their compiled code
def _subclass(base: type, forward: Any, key: str | None = None, transposed: bool = False) -> type:
    members = ({"forward": forward} if forward else {}) | (
        {key: _Dequantized(key, transposed)} if key else {}
    )
    return type(base.__name__, (base,), members | {"__module__": __name__})


class _Dequantized:
    """Unlike a property, it gives way to an attribute of the instance."""

    def __init__(self, key: str, transposed: bool) -> None:
        self._key, self._transposed = key, transposed

    def __get__(self, layer: Any, _kind: type | None = None) -> Any:
        if layer is None:
            return self
        weight = dequantize(getattr(layer, self._key + PACKED), getattr(layer, f"{self._key}_packing"))
        return weight.T if self._transposed else weight


def _linear(layer: Any, input: Tensor) -> Tensor:
    return linear(input, layer.weight_4bit, layer.weight_packing, layer.bias)


def _adapted_linear(adapter: Any, x: Tensor) -> Tensor:
    """As peft's, but the frozen product is added onto the adapter's, with no pass over either's result."""
    layer = adapter.base_layer
    if adapter.disable_adapters:
        return layer(x)
    dropout, down, up, scale = internals.lora_parts(adapter)
    # Autocast would keep its own casts until the forward pass ends, also of blocks that are recomputed.
    down_RI, up_OR = (factor.weight.to(layer.weight_packing.dtype) for factor in (down, up))
    low = F.linear(dropout(x).reshape(-1, x.shape[-1]), down_RI) * scale
    return linear(x, layer.weight_4bit, layer.weight_packing, F.linear(low, up_OR, layer.bias))


def _adapted_experts(adapter: Any, *arguments: Any, **keywords: Any) -> Any:
    """peft's would look for a parameter to wrap."""
    if adapter.disable_adapters:
        return adapter.base_layer(*arguments, **keywords)
    experts, key = adapter.get_base_layer(), adapter.parameter_name
    with patched(experts, key, adapter.get_param()):  # or the next line would dequantize it twice
        weight = adapter.get_param() + adapter.get_delta_weight("default")
    with patched(experts, key, weight):
        return adapter.base_layer(*arguments, **keywords)
