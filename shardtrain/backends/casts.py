"""16-bit passes on the engines that hold fp32 weights, where autocast alone leaves parts in fp32."""

from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardtrain.hf.internals import is_stacked_experts
from shardtrain.hf.towers import language_model_beside_images
from shardtrain.hf.traits import is_transformers_class, is_unaltered, runs_transformers_code, stacked_weights
from shardtrain.models.gpt import GPT
from shardtrain.ops.autocast import COPY, autocast_dtype, copy_of
from shardtrain.transforms import Transform, replace_forward

GROUPED_ALIGNMENT = 8  # elements of 16 bits: the grouped product refuses other strides


def is_known_code(model: nn.Module) -> bool:
    """Whether all its code is ours or transformers', which is written for 16 bits too."""
    return (isinstance(model, GPT) or is_transformers_class(model)) and is_unaltered(model)


def cast_experts(model: nn.Module) -> None:
    """Their grouped product is outside autocast. In fp32 it is a loop, which waits for the GPU."""
    for module in model.modules():
        if has_grouped_products(module) and "forward" not in vars(module):
            _cast_by(_with_cast_weights, module)


def cast_stream(model: nn.Module) -> None:
    """An embedding's output, and a norm's, has its weight's type, and takes the residual stream with it."""
    for module in model.modules():
        if isinstance(module, nn.Embedding) or type(module).__name__.endswith("RMSNorm"):
            _cast_by(_with_cast_result, module)


def keep_stream_in_fp32(model: nn.Module, dtype: torch.dtype) -> None:
    """Where an embedding is frozen, and so held in the `dtype` of the passes."""
    for module in model.modules():
        if (
            isinstance(module, nn.Embedding)
            and module.weight.dtype == dtype
            and "forward" not in vars(module)
        ):
            _cast_by(_with_fp32_result, module)


def merge_images_in_the_models_type(model: nn.Module, dtype: torch.dtype, stream: torch.dtype) -> None:
    """Some models, such as SmolVLM, give an image's features the type of their own first weight.

    The tokens' embeddings have that type too, until the language model takes them into its `stream`.
    They are rounded to `dtype` there, so that a model and its reference agree whichever type each has.
    """
    if (found := language_model_beside_images(model)) is None:
        return
    merger, language_model = found

    def into_stream(_: nn.Module, inputs: Any, keywords: dict[str, Any]) -> Any:
        if (embeddings := keywords.get("inputs_embeds")) is None:
            return None
        return inputs, keywords | {"inputs_embeds": embeddings.to(dtype).to(stream)}

    language_model.get_input_embeddings().register_forward_hook(lambda _, __, result: result.to(merger.dtype))
    language_model.register_forward_pre_hook(into_stream, with_kwargs=True)


class WeightCopies:
    """The weights of the matrix products in 16 bits, for a whole step. Autocast casts them in every pass."""

    def __init__(self, modules: Iterable[nn.Module], dtype: torch.dtype) -> None:
        self._dtype, self._are_made = dtype, False
        self._places: list[tuple[nn.Module, str]] = []
        for module in modules:
            if has_grouped_products(module):
                self._places += [(module, name) for name in stacked_weights(module)]
            elif type(module) is nn.Linear:
                self._places.append((module, "weight"))
                if "forward" not in vars(module):  # the chunked head has its own, which looks for a copy
                    _cast_by(_linear, module)

    @property
    def elements(self) -> int:
        return sum(weight.numel() for weight in self._weights())

    @torch.no_grad()
    def make(self) -> None:
        for weight in () if self._are_made else self._weights():
            setattr(weight, COPY, weight.to(self._dtype))
        self._are_made = True

    def drop(self) -> None:
        """Before the weights change."""
        for weight in self._weights() if self._are_made else ():
            delattr(weight, COPY)
        self._are_made = False

    def _weights(self) -> set[Tensor]:
        weights = (getattr(module, name) for module, name in self._places)
        return {weight for weight in weights if weight.dtype != self._dtype}


def _cast_by(function: Callable[..., Any], module: nn.Module) -> None:
    """As a bound method. With a `partial`, dynamo would compile each layer anew."""
    replace_forward(module, Transform.CAST, MethodType(function, module))


def has_grouped_products(module: nn.Module) -> bool:
    if not (is_stacked_experts(module) and runs_transformers_code(module)):
        return False
    sizes = [
        size for weight in module.parameters(recurse=False) if weight.ndim == 3 for size in weight.shape[1:]
    ]
    return bool(sizes) and not any(size % GROUPED_ALIGNMENT for size in sizes)


def _with_cast_weights(experts: nn.Module, hidden_states: Tensor, *choices: Any, **keywords: Any) -> Any:
    dtype = autocast_dtype(hidden_states)
    weights = {name: _from_copy(weight).to(dtype) for name, weight in stacked_weights(experts).items()}
    seen: Any = _Overlay(experts, weights)
    return type(experts).forward(seen, hidden_states.to(dtype), *choices, **keywords)


class _Overlay:
    """A module with other weights. The module itself stays as it is, as a compiled graph requires."""

    def __init__(self, module: nn.Module, weights: dict[str, Tensor]) -> None:
        self._module, self._weights = module, weights

    def __getattr__(self, name: str) -> Any:
        return self._weights[name] if name in self._weights else getattr(self._module, name)


def _with_cast_result(module: nn.Module, *inputs: Any, **keywords: Any) -> Any:
    result = type(module).forward(module, *inputs, **keywords)
    return result.to(autocast_dtype(result)) if isinstance(result, Tensor) else result


def _with_fp32_result(module: nn.Module, *inputs: Any, **keywords: Any) -> Any:
    result = type(module).forward(module, *inputs, **keywords)
    return result.float() if isinstance(result, Tensor) else result


def _linear(layer: nn.Linear, input: Tensor) -> Tensor:
    return F.linear(input, _from_copy(layer.weight), layer.bias)


def _from_copy(weight: Tensor) -> Tensor:
    """The step's copy if there is one, with a gradient that leads to the weight."""
    if (copy := copy_of(weight, autocast_dtype(weight))) is None:
        return weight
    return _AlreadyCast.apply(weight, copy) if weight.requires_grad else copy


class _AlreadyCast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        return copy.view_as(copy)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0].float(), None
