"""Models from transformers, built without weights."""

import json
from pathlib import Path
from typing import Any

import torch

from shardtrain.config.schema.model import ModelConfig
from shardtrain.errors import UserError
from shardtrain.extras import require
from shardtrain.hf.byte_tokenizer import save_byte_tokenizer
from shardtrain.hf.config import (
    SPECIAL_TOKENS,
    fit_to_data,
    new_config,
    resize_vocabulary,
    stored_config,
    unusable,
)
from shardtrain.hf.config_keys import require_known_keys
from shardtrain.hf.data_shape import DataShape
from shardtrain.hf.files import fetch
from shardtrain.hf.heads import CAUSAL_LM, MASKED_LM, HeadKind, kind_for, require_fit
from shardtrain.hf.init import SeededWeights
from shardtrain.hf.lora import add_lora
from shardtrain.hf.pretrained import PretrainedWeights, token_rows
from shardtrain.weights.blueprint import Blueprint, WeightSource
from shardtrain.weights.weightless import without_weights

_GENERATION_CONFIG = "generation_config.json"
_MASKED_LM = "For masked-language modelling, set task.name: masked_lm."


def hf_blueprint(config: ModelConfig, data: DataShape, seed: int, shapes_only: bool = False) -> Blueprint:
    architecture = stored_config(config) if config.hf else new_config(config, data)
    kind = kind_for(data, architecture)
    _require_fit(kind, architecture, config)
    grows = config.hf is not None and resize_vocabulary(architecture, config, data)
    class_order = fit_to_data(architecture, config, data)
    model = _weightless_model(kind, architecture, config)
    require_known_keys(config, model)
    if kind == CAUSAL_LM and not config.has_own_loss and sees_later_tokens(model):
        switch = "Set model.args.is_decoder: true to train it left to right. "
        raise UserError(
            f"{_named(config)} is an encoder: each token sees those after it, so predicting the next one "
            f"would teach it nothing. {switch if hasattr(architecture, 'is_decoder') else ''}{_MASKED_LM}"
        )

    weights: WeightSource
    generation: dict[str, Any] = {}
    new: list[str] = []
    if config.hf and config.pretrained:
        weights = pretrained = PretrainedWeights(
            model, config.hf, seed, kind.outputs == "classes", class_order, is_altered=bool(config.args)
        )
        if not shapes_only or Path(config.hf).is_dir():  # an estimate is not worth a download
            pretrained.untie_what_differs(model)
            new = pretrained.new_modules() if config.lora else []
        path = fetch(config.hf, _GENERATION_CONFIG)
        generation = json.loads(path.read_bytes()) if path and model.can_generate() else {}
    else:
        weights = SeededWeights(model, seed)
    if data.stop_tokens:
        generation = _stopping_at(data.stop_tokens, generation, architecture)

    def save_config(folder: Path) -> None:
        architecture.save_pretrained(folder)
        if data.has_plain_bytes:
            save_byte_tokenizer(folder, data.chat_template)
        if generation:
            (folder / _GENERATION_CONFIG).write_text(json.dumps(generation, indent=2), encoding="utf-8")

    blueprint = Blueprint(model, weights, save_config=save_config)
    if config.lora is None:
        return blueprint
    return add_lora(blueprint, config, seed, kind, new, list(token_rows(model).values()) if grows else [])


def _require_fit(kind: HeadKind, architecture: Any, config: ModelConfig) -> None:
    if config.trust_remote_code:
        return
    if kind == CAUSAL_LM and not kind.takes(architecture) and MASKED_LM.takes(architecture):
        raise UserError(f"{_named(config)} is an encoder, not a causal language model. {_MASKED_LM}")
    require_fit(kind, architecture, _named(config))


def _weightless_model(kind: HeadKind, architecture: Any, config: ModelConfig) -> Any:
    build = getattr(require("transformers", "hf"), kind.auto_class).from_config
    try:
        model: Any = without_weights(
            lambda: build(architecture, dtype=torch.float32, trust_remote_code=config.trust_remote_code)
        )
    except UserError:
        raise
    except Exception as error:  # a layer rejects sizes that do not fit in any way that it likes
        raise unusable(config, error) from error
    model.tie_weights()
    architecture.architectures = [type(model).__name__]
    return model


def sees_later_tokens(model: Any) -> bool:
    """By what its attention layers declare. Older encoders declare nothing, and have a masked-LM head."""
    text = model.config.get_text_config()
    if getattr(text, "is_causal", True) is False or text.model_type == "cpmant":  # all its input is a prefix
        return True
    if getattr(text, "is_decoder", False) or getattr(text, "causal", False):
        return False
    layers = [layer for layer in model.modules() if getattr(layer, "config", text) is text]
    if declared := [layer.is_causal for layer in layers if hasattr(layer, "is_causal")]:
        return not any(declared)
    return type(model.config) in require("transformers", "hf").MODEL_FOR_MASKED_LM_MAPPING


def _stopping_at(tokens: tuple[int, ...], generation: dict[str, Any], architecture: Any) -> dict[str, Any]:
    """Generation settings that stop at these tokens too."""
    text = architecture.get_text_config()
    generation = generation or {key: getattr(text, key, None) for key in SPECIAL_TOKENS}
    ends = generation.get("eos_token_id")
    known = [ends] if isinstance(ends, int) else ends or []
    return generation | {"eos_token_id": list(dict.fromkeys([*known, *tokens]))}


def _named(config: ModelConfig) -> str:
    return f"model.hf: {config.hf}" if config.hf else f"model.architecture: {config.architecture}"
