"""LoRA adapters, through peft."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import nn

from shardtrain.config.schema.model import ModelConfig
from shardtrain.errors import UserError
from shardtrain.extras import require
from shardtrain.models.blueprint import Adapter, Blueprint
from shardtrain.models.recording import writes_of
from shardtrain.models.seeded import draw_range


def add_lora(base: Blueprint, config: ModelConfig, seed: int, also_trained: list[nn.Parameter]) -> Blueprint:
    peft, conv1d = require("peft", "hf"), require("transformers.pytorch_utils", "hf").Conv1D
    assert config.lora is not None
    model = base.module
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=config.hf,
        r=config.lora.r,
        lora_alpha=config.lora.alpha,
        lora_dropout=config.lora.dropout,
        target_modules=config.lora.target_modules,
        fan_in_fan_out=any(isinstance(module, conv1d) for module in model.modules()),
    )
    try:
        peft.inject_adapter_in_model(settings, model)
    except ValueError as error:
        raise UserError(f"model.lora.target_modules: {error}") from error
    for parameter in also_trained:
        parameter.requires_grad_(True)
    model.disable_adapter = partial(_adapters_disabled, model)  # type: ignore[assignment]

    parameters = dict(model.named_parameters())
    names = {id(parameter): name for name, parameter in parameters.items()}
    adapters = {}
    for name, layer in model.named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            adapts_a_parameter = hasattr(layer, "parameter_name")  # stacked experts, or their router
            weight = layer.get_param() if adapts_a_parameter else layer.base_layer.weight
            is_tied = not names[id(weight)].startswith(f"{name}.")
            if is_tied or not (adapts_a_parameter or isinstance(layer.base_layer, nn.Linear | conv1d)):
                raise UserError(
                    f"model.lora.target_modules: {name} is not a linear layer with its own weight."
                )
            takes_rows = weight.dim() == 3 and not getattr(layer, "_did_swap_in_out_features", False)
            transposed = takes_rows or isinstance(layer.base_layer, conv1d)
            adapters[name] = Adapter(layer.scaling["default"], transposed, names[id(weight)])
    shapes = {name: parameter.shape for name, parameter in parameters.items()}

    def read_range(name: str, start: int, stop: int) -> torch.Tensor:
        if ".lora_A." in name:
            writes = writes_of(partial(nn.init.kaiming_uniform_, a=5**0.5), shapes[name])
            return draw_range(writes, seed, name, start, stop)
        if ".lora_B." in name:
            return torch.zeros(stop - start)
        return base.read_range(name.replace(".base_layer", ""), start, stop)

    save_base_config = base.save_config  # not `base`, which would keep its files open

    def save_config(folder: Path) -> None:
        assert save_base_config is not None
        save_base_config(folder)
        settings.save_pretrained(str(folder))

    return Blueprint(model, read_range, base.attention_width, adapters, save_config)


@contextmanager
def _adapters_disabled(model: nn.Module) -> Iterator[None]:
    """peft's `disable_adapter`, without its changes to `requires_grad`, which an engine has built upon."""
    tuner_layer = require("peft.tuners.tuners_utils", "hf").BaseTunerLayer
    before = {layer: layer.disable_adapters for layer in model.modules() if isinstance(layer, tuner_layer)}
    for layer in before:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer, disabled in before.items():
            layer._disable_adapters = disabled
