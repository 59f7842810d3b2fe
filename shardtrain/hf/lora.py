"""LoRA adapters, through peft."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from shardtrain.config.schema.model import ModelConfig
from shardtrain.errors import UserError
from shardtrain.extras import require
from shardtrain.hf import internals
from shardtrain.hf.files import commit_of
from shardtrain.hf.heads import HeadKind, head_modules
from shardtrain.hf.quantization import quantizable
from shardtrain.hf.traits import output_head, runs_transformers_code
from shardtrain.hub import split_revision
from shardtrain.weights.blueprint import AdapterRecord, Blueprint
from shardtrain.weights.recording import writes_of
from shardtrain.weights.seeded import draw_range


def add_lora(
    base: Blueprint,
    config: ModelConfig,
    seed: int,
    kind: HeadKind | None,
    new_modules: Sequence[str] = (),
    also_trained: Sequence[nn.Parameter] = (),
    unadapted: Sequence[str] = (),
) -> Blueprint:
    """A classifier's head, and modules that have no pretrained weights, are trained whole.

    `unadapted` modules get no adapter, here or where peft loads it into a model that has all its towers.
    """
    peft, conv1d = require("peft", "hf"), require("transformers.pytorch_utils", "hf").Conv1D
    assert config.lora is not None
    model = base.module
    # Files that are in 4 bits already stay as they are.
    quantized = base.quantized or (quantizable(model, config.quantize) if config.quantize else {})
    heads = head_modules(model) if kind and kind.outputs == "classes" else []
    whole = _outermost([*heads, *new_modules, *_named_modules(model, config.lora.modules_to_save)])
    excluded = [
        *map(re.escape, _not_adapted(model, whole)),
        *(rf"{re.escape(path)}(\..*)?" for path in unadapted),
    ]
    settings = peft.LoraConfig(
        task_type=kind and kind.peft_task,
        base_model_name_or_path=config.hf and split_revision(config.hf)[0],
        revision=config.source and commit_of(config.source),
        r=config.lora.r,
        lora_alpha=config.lora.alpha,
        lora_dropout=config.lora.dropout,
        use_dora=config.lora.use_dora,
        use_rslora=config.lora.use_rslora,
        target_modules=config.lora.target_modules,
        exclude_modules="|".join(excluded) or None,
        fan_in_fan_out=any(isinstance(module, conv1d) for module in model.modules()),
    )
    try:
        peft.inject_adapter_in_model(settings, model)
    except ValueError as error:
        if config.lora.use_dora and "DoRA" in str(error).replace("use_dora", "DoRA"):
            raise UserError(
                "model.lora.use_dora: peft has no DoRA for stacked experts or their routers. Name the other "
                "layers in model.lora.target_modules, such as [q_proj, k_proj, v_proj, o_proj]."
            ) from error
        is_default = config.lora.target_modules == "all-linear"
        advice = " List the other layers in place of all-linear." if is_default else ""
        raise UserError(f"model.lora.target_modules: {error}{advice}") from error
    for parameter in chain(also_trained, *(model.get_submodule(path).parameters() for path in whole)):
        parameter.requires_grad_(True)
    settings.modules_to_save = whole or None  # only now, or peft would keep a frozen copy of each
    if settings.task_type is None:
        settings.auto_mapping = {
            "base_model_class": type(model).__name__,
            "parent_library": type(model).__module__,
        }
    model.disable_adapter = partial(internals.adapters_disabled, model)  # type: ignore[assignment]

    parameters = dict(model.named_parameters())
    names = {id(parameter): name for name, parameter in parameters.items()}
    adapters = {}
    for name, layer in model.named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            adapts_a_parameter = internals.adapts_a_parameter(layer)
            inner = layer.get_base_layer()
            weight = layer.get_param() if adapts_a_parameter else inner.weight
            is_tied = not names[id(weight)].startswith(f"{name}.")
            if is_tied or not (adapts_a_parameter or isinstance(inner, nn.Linear | conv1d)):
                raise UserError(
                    f"model.lora.target_modules: {name} is not a linear layer with its own weight."
                )
            takes_rows = weight.dim() == 3 and not internals.swaps_features(layer)
            transposed = takes_rows or isinstance(inner, conv1d)
            adapters[name] = AdapterRecord(layer.scaling["default"], transposed, names[id(weight)])
    shapes = {name: parameter.shape for name, parameter in parameters.items()}

    def read_range(name: str, start: int, stop: int) -> torch.Tensor:
        if internals.LORA_DOWN in name:
            writes = writes_of(partial(nn.init.kaiming_uniform_, a=5**0.5), shapes[name])
            return draw_range(writes, seed, name, start, stop)
        if internals.LORA_UP in name:
            return torch.zeros(stop - start)
        return base.weights(internals.plain_name(name), start, stop)

    save_base_config = base.save_config  # not `base`, which would keep its files open

    def save_config(folder: Path) -> None:
        if save_base_config is not None:
            save_base_config(folder)
        settings.save_pretrained(str(folder))

    frozen = {internals.plain_name(name): name for name, p in parameters.items() if not p.requires_grad}
    quantized = {frozen[name]: how for name, how in quantized.items() if name in frozen}
    if config.quantize and not quantized:
        raise UserError("model.quantize: the model has no frozen linear layer to quantize. Remove the key.")
    return with_first_magnitudes(
        Blueprint(model, read_range, adapters, save_config, carried=base.carried, quantized=quantized)
    )


def with_first_magnitudes(blueprint: Blueprint, loaded: Collection[str] = ()) -> Blueprint:
    """DoRA's lengths, unless they were `loaded`, start as those of the weights under them."""
    adapters = {internals.magnitude_name(layer): adapter for layer, adapter in blueprint.adapters.items()}
    if not (names := adapters.keys() & blueprint.shapes.keys() - set(loaded)):
        return blueprint

    def read_range(name: str, start: int, stop: int) -> torch.Tensor:
        if name not in names:
            return blueprint.weights(name, start, stop)
        weight = blueprint.computed_with(adapters[name].weight)
        weight = weight.transposed() if adapters[name].transposed else weight
        return (
            weight.read(start * weight.shape[1], stop * weight.shape[1]).view(-1, weight.shape[1]).norm(dim=1)
        )

    return replace(blueprint, weights=read_range)


def _named_modules(model: nn.Module, names: list[str]) -> Iterator[str]:
    """By the end of their paths, as peft matches them."""
    for name in names:
        if not (found := [path for path, _ in model.named_modules() if f".{path}".endswith(f".{name}")]):
            children = ", ".join(child for child, _ in model.named_children())
            raise UserError(
                f"model.lora.modules_to_save: no module is named {name}. The model has {children}."
            )
        yield from found


def _outermost(paths: list[str]) -> list[str]:
    inside = tuple(f"{path}." for path in paths)
    return [path for path in dict.fromkeys(paths) if path and not path.startswith(inside)]


def _not_adapted(model: Any, whole: list[str]) -> list[str]:
    """Also the layer whose weight torch's attention reads without calling it: its adapter would never run."""
    inner = [path for name in whole for path, _ in model.get_submodule(name).named_modules(prefix=name)]
    attention = (path for path, layer in model.named_modules() if isinstance(layer, nn.MultiheadAttention))
    return inner + [f"{path}.out_proj" for path in attention] + _more_than_products(model)


def _more_than_products(model: Any) -> list[str]:
    """transformers' linear layers that go on from their product, as Llama 4's router picks experts.

    peft adds to a layer's output, which for these is not the same as adding to the weight.
    """
    layers = {
        path: layer
        for path, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and runs_transformers_code(layer) and layer is not output_head(model)
    }
    examples = {type(layer): layer for layer in layers.values()}
    others = tuple(kind for kind, layer in examples.items() if not _is_a_product(layer))
    return [path for path, layer in layers.items() if type(layer) in others]


def _is_a_product(layer: nn.Linear) -> bool:
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu")
    weights = {name: draw(parameter.shape) for name, parameter in layer.named_parameters()}
    input = draw(2, layer.in_features)
    try:
        output = torch.func.functional_call(layer, weights, input)
        return torch.allclose(output, F.linear(input, weights["weight"], weights.get("bias")), atol=1e-2)
    except (RuntimeError, TypeError):  # it takes another shape, or gives several results
        return False
