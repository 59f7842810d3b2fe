"""LoRA adapters, through peft."""

from pathlib import Path

import torch
from torch import nn

from shardtrain.config.schema.model import ModelConfig
from shardtrain.errors import UserError
from shardtrain.extras import require
from shardtrain.models.blueprint import Adapter, Blueprint, sliced
from shardtrain.seeds import derive_seed


def add_lora(base: Blueprint, config: ModelConfig, seed: int) -> Blueprint:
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

    parameters = dict(model.named_parameters())
    adapters = {}
    for name, layer in model.named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            is_tied = f"{name}.base_layer.weight" not in parameters
            if is_tied or not isinstance(layer.base_layer, nn.Linear | conv1d):
                raise UserError(
                    f"model.lora.target_modules: {name} is not a linear layer with its own weight."
                )
            adapters[name] = Adapter(layer.scaling["default"], isinstance(layer.base_layer, conv1d))
    shapes = {name: parameter.shape for name, parameter in parameters.items()}

    def read_weight(name: str) -> torch.Tensor:
        if ".lora_A." in name:
            generator = torch.Generator().manual_seed(derive_seed(seed, name))
            return nn.init.kaiming_uniform_(torch.empty(shapes[name]), a=5**0.5, generator=generator)
        if ".lora_B." in name:
            return torch.zeros(shapes[name])
        return base.read_weight(name.replace(".base_layer.", "."))

    def save_config(folder: Path) -> None:
        assert base.save_config is not None
        base.save_config(folder)
        settings.save_pretrained(str(folder))

    return Blueprint(model, sliced(read_weight), base.attention_width, adapters, save_config)
