"""LoRA adapters, through peft."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import UnionType
from typing import Any

import torch
from torch import nn

from shardtrain.config.schema.model import ModelConfig
from shardtrain.errors import UserError
from shardtrain.extras import require
from shardtrain.models.blueprint import Adapter, Blueprint
from shardtrain.models.recording import writes_of
from shardtrain.models.seeded import draw_range
from shardtrain.terminal import log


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
        target_modules=_targets(model, config.lora.target_modules, nn.Linear | conv1d),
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

    def read_range(name: str, start: int, stop: int) -> torch.Tensor:
        if ".lora_A." in name:
            writes = writes_of(partial(nn.init.kaiming_uniform_, a=5**0.5), shapes[name])
            return draw_range(writes, seed, name, start, stop)
        if ".lora_B." in name:
            return torch.zeros(stop - start)
        return base.read_range(name.replace(".base_layer.", "."), start, stop)

    save_base_config = base.save_config  # not `base`, which would keep its files open

    def save_config(folder: Path) -> None:
        assert save_base_config is not None
        save_base_config(folder)
        settings.save_pretrained(str(folder))

    return Blueprint(model, read_range, base.attention_width, adapters, save_config)


def _targets(model: Any, wanted: str | list[str], linear: UnionType) -> str | list[str]:
    """peft takes `all-linear` to include stacked experts, whose adapters an export cannot merge."""
    experts = [name for name, weight in model.named_parameters() if weight.dim() == 3 and "expert" in name]
    if wanted != "all-linear" or not experts:
        return wanted
    log.warning(f"model.lora: the stacked experts, such as {experts[0]}, and their routers get no adapters.")
    head = model.get_output_embeddings()
    return [name for name, layer in model.named_modules() if isinstance(layer, linear) and layer is not head]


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
