"""Causal language models from Hugging Face, built without weights."""

import copy
import difflib
from pathlib import Path
from typing import Any

import torch

from shardtrain.config.schema.model import ModelConfig
from shardtrain.errors import UserError
from shardtrain.extras import require
from shardtrain.models.blueprint import Blueprint, sliced
from shardtrain.models.hf_weights import PretrainedWeights, SeededWeights
from shardtrain.models.lora import add_lora


def hf_blueprint(config: ModelConfig, seed: int) -> Blueprint:
    transformers, accelerate = require("transformers", "hf"), require("accelerate", "hf")
    assert config.hf is not None
    architecture = _read_architecture(transformers, config)
    with accelerate.init_empty_weights():  # buffers stay real: no file holds the rotary frequencies
        try:
            model = transformers.AutoModelForCausalLM.from_config(
                architecture, dtype=torch.float32, trust_remote_code=config.trust_remote_code
            )
        except ValueError as error:
            raise _unusable(config, error) from error
    model.tie_weights()
    architecture.architectures = [type(model).__name__]

    def save_config(folder: Path) -> None:
        architecture.save_pretrained(folder)
        if config.pretrained:
            _copy_generation_config(transformers, config, folder)

    text = architecture.get_text_config()
    blueprint = Blueprint(
        model,
        sliced(
            PretrainedWeights(model, config)
            if config.pretrained
            else SeededWeights(copy.deepcopy(model), seed)
        ),
        attention_width=getattr(text, "num_hidden_layers", 0) * getattr(text, "hidden_size", 0),
        save_config=save_config,
    )
    return blueprint if config.lora is None else add_lora(blueprint, config, seed)


def _read_architecture(transformers: Any, config: ModelConfig) -> Any:
    try:
        architecture, unknown = transformers.AutoConfig.from_pretrained(
            config.hf, trust_remote_code=config.trust_remote_code, return_unused_kwargs=True, **config.args
        )
    except Exception as error:  # the hub client and the config's validators each have their own types
        raise _unusable(config, error) from error
    for key in config.args.keys() & unknown.keys():
        nearest = difflib.get_close_matches(key, architecture.to_dict(), n=1)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        raise UserError(f"model.args.{key}: a {architecture.model_type} config has no such key.{hint}")
    if getattr(architecture, "quantization_config", None):
        raise UserError(f"model.hf: {config.hf} is quantized. Name the unquantized model.")
    return architecture


def _unusable(config: ModelConfig, error: Exception) -> UserError:
    if "trust_remote_code" in str(error):
        return UserError(
            f"model.hf: {config.hf} comes with its own Python code. "
            "If you trust it, set model.trust_remote_code: true."
        )
    reason = str(error).strip().partition("\n")[0]
    return UserError(f"model.hf: cannot open {config.hf} as a causal language model: {reason}")


def _copy_generation_config(transformers: Any, config: ModelConfig, folder: Path) -> None:
    name = "generation_config.json"
    source = transformers.utils.cached_file(config.hf, name, _raise_exceptions_for_missing_entries=False)
    if source is not None:
        (folder / name).write_bytes(Path(source).read_bytes())
