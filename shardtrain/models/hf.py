"""Causal language models from Hugging Face, built without weights."""

import copy
from pathlib import Path
from typing import Any

import torch

from shardtrain.config.schema.model import ModelConfig
from shardtrain.errors import UserError
from shardtrain.extras import require
from shardtrain.models.blueprint import Blueprint, sliced
from shardtrain.models.byte_tokenizer import save_byte_tokenizer
from shardtrain.models.data_shape import DataShape
from shardtrain.models.hf_config import new_config, stored_config, unusable
from shardtrain.models.hf_weights import PretrainedWeights, SeededWeights
from shardtrain.models.lora import add_lora


def hf_blueprint(config: ModelConfig, data: DataShape, seed: int) -> Blueprint:
    transformers, accelerate = require("transformers", "hf"), require("accelerate", "hf")
    architecture = stored_config(config) if config.hf else new_config(config, data)
    if config.architecture and type(architecture) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(f"model.architecture: {config.architecture} is not a causal language model.")
    pretrained = config.hf is not None and config.pretrained
    with accelerate.init_empty_weights():  # buffers stay real: no file holds the rotary frequencies
        try:
            model = transformers.AutoModelForCausalLM.from_config(
                architecture, dtype=torch.float32, trust_remote_code=config.trust_remote_code
            )
        except Exception as error:  # a layer rejects sizes that do not fit in any way that it likes
            raise unusable(config, error) from error
    model.tie_weights()
    architecture.architectures = [type(model).__name__]

    def save_config(folder: Path) -> None:
        architecture.save_pretrained(folder)
        if data.tokenizer == "bytes":
            save_byte_tokenizer(folder, data.chat_template)
        if pretrained:
            _copy_generation_config(transformers, config, folder)

    text = architecture.get_text_config()
    blueprint = Blueprint(
        model,
        sliced(PretrainedWeights(model, config) if pretrained else SeededWeights(copy.deepcopy(model), seed)),
        attention_width=getattr(text, "num_hidden_layers", 0) * getattr(text, "hidden_size", 0),
        save_config=save_config,
    )
    return blueprint if config.lora is None else add_lora(blueprint, config, seed)


def _copy_generation_config(transformers: Any, config: ModelConfig, folder: Path) -> None:
    name = "generation_config.json"
    source = transformers.utils.cached_file(config.hf, name, _raise_exceptions_for_missing_entries=False)
    if source is not None:
        (folder / name).write_bytes(Path(source).read_bytes())
