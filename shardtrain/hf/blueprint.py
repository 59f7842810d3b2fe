"""Models from transformers, built without weights."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from shardtrain.config.schema.model import ModelConfig
from shardtrain.distributed.world import Group
from shardtrain.errors import UserError
from shardtrain.extras import require
from shardtrain.hf.byte_tokenizer import save_byte_tokenizer
from shardtrain.hf.causality import sees_later_tokens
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
from shardtrain.hf.heads import (
    CAUSAL_LM,
    MASKED_LM,
    MULTIMODAL_LM,
    HeadKind,
    as_named,
    kind_for,
    require_fit,
    scores_yes_or_no,
)
from shardtrain.hf.init import SeededWeights
from shardtrain.hf.lora import add_lora
from shardtrain.hf.pretrained import PretrainedWeights, token_rows
from shardtrain.hf.quantization import quantizable, stored_format
from shardtrain.hf.towers import idle_parts, remove_towers
from shardtrain.weights.blueprint import Blueprint, Carried, WeightSource
from shardtrain.weights.four_bit import LEVELS, Quantization
from shardtrain.weights.weightless import without_weights

_GENERATION_CONFIG = "generation_config.json"
_MASKED_LM = "For masked-language modelling, set task.name: masked_lm."


def hf_blueprint(
    config: ModelConfig,
    data: DataShape,
    seed: int,
    shapes_only: bool,
    as_recorded: bool = False,
    ranks: Group | None = None,
) -> Blueprint:
    """`as_recorded`: for an older checkpoint, of the task's auto class with its towers, and a new head.

    `ranks` all build it together.
    """
    architecture = stored_config(config) if config.hf else new_config(config, data)
    kind, is_pretrained = kind_for(data, architecture), bool(config.hf and config.pretrained)
    if (is_pretrained or data.chats_have_images) and not as_recorded:
        _require_no_encoder(kind, architecture, config)
        kind = as_named(kind, architecture)
    _require_fit(kind, architecture, config)
    grows = config.hf is not None and resize_vocabulary(architecture, config, data)
    if is_pretrained and not as_recorded and not config.has_own_loss and scores_yes_or_no(architecture, data):
        architecture.problem_type = (
            "multi_label_classification"  # transformers' name for a binary cross-entropy
        )
        data = replace(data, classes=())
    class_order = fit_to_data(architecture, config, data)
    model = _weightless_model(kind, architecture, config)
    architecture = model.config  # which may be only the text's part
    unadapted = [] if as_recorded else idle_parts(model, config, data)
    if is_pretrained:
        remove_towers(model, unadapted)
    require_known_keys(config, model)
    if kind in (CAUSAL_LM, MULTIMODAL_LM) and not config.has_own_loss and sees_later_tokens(model):
        switch = (
            ""
            if getattr(architecture, "is_decoder", True)
            else "Set model.args.is_decoder: true to train it left to right. "
        )
        raise UserError(
            f"{_named(config)} is an encoder: each token sees those after it, so predicting the next one "
            f"would teach it nothing. {switch}{_MASKED_LM}"
        )

    weights: WeightSource
    generation: dict[str, Any] = {}
    new: list[str] = []
    carried: Carried = dict
    quantized: dict[str, Quantization] = {}
    if config.source and is_pretrained:
        weights = pretrained = PretrainedWeights(model, config, seed, kind.outputs == "classes", class_order)
        carried = pretrained.carried
        if config.lora and (stored := stored_format(config.source)) in LEVELS:
            quantized = quantizable(model, str(stored))
        if not shapes_only or Path(config.source).is_dir():  # an estimate is not worth a download
            pretrained.untie_what_differs(model, ranks)
            if quantized:  # its makers may have left some layers in 16 bits
                quantized = {
                    name: quantized[name] for name in sorted(quantized.keys() & pretrained.in_four_bits())
                }
            new = pretrained.new_modules() if config.lora else []
        path = fetch(config.source, _GENERATION_CONFIG)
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

    blueprint = Blueprint(model, weights, save_config=save_config, carried=carried, quantized=quantized)
    if config.lora is None:
        return blueprint
    rows = list(token_rows(model).values()) if grows or data.added_tokens else []
    return add_lora(blueprint, config, seed, kind, new, rows, unadapted)


def _require_no_encoder(kind: HeadKind, architecture: Any, config: ModelConfig) -> None:
    """transformers would make a causal model of the decoder alone."""
    if kind == CAUSAL_LM and getattr(architecture, "is_encoder_decoder", False) and kind.takes(architecture):
        raise UserError(
            f"{_named(config)} is an encoder-decoder, and as a causal language model it would lose its "
            "encoder. Use data.format: pairs, or with data of your own, task.name: seq2seq."
        )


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
    if type(model).forward is torch.nn.Module.forward:
        raise UserError(
            f"{_named(config)} is several models in one, with no single loss. Name one of its parts."
        )
    model.tie_weights()
    model.config.architectures = [type(model).__name__]
    return model


def _stopping_at(tokens: tuple[int, ...], generation: dict[str, Any], architecture: Any) -> dict[str, Any]:
    """Generation settings that stop at these tokens too."""
    text = architecture.get_text_config()
    generation = generation or {key: getattr(text, key, None) for key in SPECIAL_TOKENS}
    ends = generation.get("eos_token_id")
    known = [ends] if isinstance(ends, int) else ends or []
    return generation | {"eos_token_id": list(dict.fromkeys([*known, *tokens]))}


def _named(config: ModelConfig) -> str:
    return f"model.hf: {config.hf}" if config.hf else f"model.architecture: {config.architecture}"
