"""The transformers config that a recipe's `model` section describes."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardtrain.config.problems import did_you_mean
from shardtrain.config.schema.model import ModelConfig
from shardtrain.config.schema.task import task_spec
from shardtrain.errors import UserError, first_line
from shardtrain.extras import require
from shardtrain.hf.config_keys import declared_keys
from shardtrain.hf.data_shape import DataShape
from shardtrain.hf.heads import name_classes
from shardtrain.hf.quantization import stored_format
from shardtrain.hub import hub_turn, load_tokenizer, split_revision
from shardtrain.terminal import log

SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")


def new_config(config: ModelConfig, data: DataShape) -> Any:
    """`model.architecture` with `model.args`. What those leave open about tokens comes from the data."""
    transformers = require("transformers", "hf")
    assert config.architecture is not None
    if config.architecture not in transformers.CONFIG_MAPPING:
        hint = did_you_mean(config.architecture, transformers.CONFIG_MAPPING.keys())
        raise UserError(f"model.architecture: transformers has no model type {config.architecture}.{hint}")
    kind = transformers.CONFIG_MAPPING[config.architecture]
    for part in kind.sub_configs.keys() & config.args.keys():
        if not isinstance(config.args[part], Mapping | None):
            raise UserError(f"model.args.{part}: expected a mapping of that part's config keys.")
    tokens = _token_settings(config, data) | ({"image_size": data.image_size} if data.image_size else {})
    if "text_config" in kind.sub_configs:
        args = config.args | {"text_config": tokens | config.args.get("text_config", {})}
    else:
        args = {key: value for key, value in tokens.items() if key in declared_keys(kind)} | config.args
    try:
        return kind(**args)
    except Exception as error:  # the validators have their own types
        reason = " ".join(str(error).split())
        raise UserError(f"model.args: these make no {config.architecture} config: {reason}") from error


def stored_config(config: ModelConfig) -> Any:
    """The config of `model.hf`, with `model.args` in place of its own values."""
    transformers = require("transformers", "hf")
    assert config.source is not None
    name, revision = split_revision(config.source)
    try:
        with hub_turn(config.source, "config") as local_files_only:
            architecture, unknown = transformers.AutoConfig.from_pretrained(
                name,
                revision=revision,
                trust_remote_code=config.trust_remote_code,
                local_files_only=local_files_only,
                return_unused_kwargs=True,
                **config.args,
            )
    except Exception as error:  # the hub client and the config's validators each have their own types
        raise unusable(config, error) from error
    for key in config.args.keys() & unknown.keys():
        hint = did_you_mean(key, architecture.to_dict())
        raise UserError(f"model.args.{key}: a {architecture.model_type} config has no such key.{hint}")
    for part in (
        architecture,
        architecture.get_text_config(),
    ):  # its weights are dequantized as they are read
        if vars(part).pop("quantization_config", None) and config.pretrained:
            stored_format(config.source)
    return architecture


def resize_vocabulary(architecture: Any, config: ModelConfig, data: DataShape) -> bool:
    """Makes room for a tokenizer's added tokens. Returns whether the model now has more rows than its files.

    Only the data or the recipe can call for it:
    many tokenizers have a few tokens beyond the rows that no text produces.
    """
    text = architecture.get_text_config()
    if "vocab_size" in config.args.get("text_config", config.args):
        as_stored = stored_config(config.model_copy(update={"args": {}}))
        return text.vocab_size > as_stored.get_text_config().vocab_size
    largest = max((data.largest_token or 0, *data.added_tokens))
    if largest < getattr(text, "vocab_size", math.inf):
        return False
    if largest >= (size := _tokenizer_size(config, data)):  # no tokenizer gave these ids
        return False
    if config.pretrained and not _extends_the_models_tokenizer(config, data):
        raise UserError(
            f"data.tokenizer: {data.tokenizer} gives other ids than the tokenizer of {config.hf}. Use that, "
            f"with any tokens added. To teach the model another, set model.args.vocab_size: {size}."
        )
    log.info(
        f"The tokenizer has {size:,} tokens and {config.hf} has {text.vocab_size:,}, so its embeddings grow."
    )
    before = text.vocab_size
    for part in (architecture, text, *(getattr(architecture, name) for name in architecture.sub_configs)):
        for key in ("vocab_size", "decoder_vocab_size"):  # an encoder and a decoder may each have their own
            if getattr(part, key, None) == before:
                setattr(part, key, size)
    return True


def fit_to_data(architecture: Any, config: ModelConfig, data: DataShape) -> list[int] | None:
    """Sets the classes and the padding. Returns what `name_classes` does."""
    outputs = 1 if data.regression else len(data.classes)
    if outputs and config.args.keys() & {"num_labels", "id2label"} and architecture.num_labels != outputs:
        raise UserError(
            f"model.args: gives the model {architecture.num_labels} outputs, and the data needs {outputs}. "
            "Remove num_labels and id2label: they follow from the data."
        )
    # A decoder classifies at the last token that is no padding. An embedding goes by the mask, and a padding
    # row would never learn, though it may be that of the end token that is pooled.
    if data.special_tokens and task_spec(data.task).head.outputs != "embeddings":
        architecture.get_text_config().pad_token_id = pad = data.special_tokens["pad_token_id"]
        rows = getattr(architecture.get_text_config(), "vocab_size", None)
        if pad and rows and pad >= rows:
            raise UserError(
                f"data.tokenizer: it pads with token {pad:,}, and the model has only {rows:,} tokens. "
                f"Use the model's own tokenizer, or set model.args.vocab_size: {pad + 1}."
            )
        has_decoder = getattr(architecture, "is_encoder_decoder", False)
        if has_decoder and getattr(architecture, "decoder_start_token_id", None) is None:
            architecture.decoder_start_token_id = pad
    own = getattr(architecture, "image_size", None)
    if (
        data.image_size
        and isinstance(own, int)
        and own != data.image_size
        and hasattr(architecture, "patch_size")
    ):
        raise UserError(f"data.image_size: the model takes images of {own} pixels, not {data.image_size}.")
    if not outputs:
        return None
    class_order = name_classes(architecture, data)
    if config.has_own_loss:  # which may well read the outputs in another way
        architecture.problem_type = config.args.get("problem_type", architecture.problem_type)
    for key in filter(config.args.get, ("problem_type", "id2label", "label2id")):
        if _as_text(config.args[key]) != _as_text(needed := getattr(architecture, key)):
            raise UserError(f"model.args.{key}: the data makes it {needed!s:.200}. Remove the key.")
    return class_order


def unusable(config: ModelConfig, error: Exception) -> UserError:
    if "trust_remote_code" in str(error):
        return UserError(
            f"model.hf: {config.hf} comes with its own Python code. "
            "If you trust it, set model.trust_remote_code: true."
        )
    reason = first_line(error)
    if config.architecture:
        return UserError(f"model.architecture: cannot build {config.architecture} from model.args: {reason}")
    return UserError(f"model.hf: cannot open {config.source}: {reason}")


def _as_text(value: Any) -> Any:
    """YAML gives an id as a number, and JSON as text."""
    return {str(key): str(item) for key, item in value.items()} if isinstance(value, Mapping) else value


def _token_settings(config: ModelConfig, data: DataShape) -> dict[str, Any]:
    """A model type's default ids belong to its makers' tokenizer, and mean nothing in another."""
    if ids := data.special_tokens:
        ends = {"decoder_start_token_id": ids["pad_token_id"], "forced_eos_token_id": ids["eos_token_id"]}
        return ids | ends | {"vocab_size": data.vocab_size}
    if data.tokenizer not in (None, "bytes"):
        tokenizer = _load_tokenizer(config, data)
        ids = {key: getattr(tokenizer, key) for key in SPECIAL_TOKENS}
        if ids["pad_token_id"] in (ids["bos_token_id"], ids["eos_token_id"]):
            ids["pad_token_id"] = None  # the padding row is never trained, and this token is in the data
        return ids | {"vocab_size": max(_size(tokenizer, data), data.vocab_size or 0)}
    if vocab_size := 256 if data.tokenizer else data.vocab_size:
        return dict.fromkeys(SPECIAL_TOKENS) | {"vocab_size": max(vocab_size, data.vocab_size or 0)}
    return {}


def _load_tokenizer(config: ModelConfig, data: DataShape) -> Any:
    assert data.tokenizer is not None
    return load_tokenizer(data.tokenizer, config.trust_remote_code)


def _tokenizer_size(config: ModelConfig, data: DataShape) -> int:
    try:
        return 256 if data.tokenizer == "bytes" else _size(_load_tokenizer(config, data), data)
    except (OSError, ValueError):  # a model that is fed ids may have no tokenizer
        return 0


def _extends_the_models_tokenizer(config: ModelConfig, data: DataShape) -> bool:
    try:
        own = _load_tokenizer(config, replace(data, tokenizer=config.source))
    except (OSError, ValueError):  # it comes without one
        return True
    ordinary = own.get_vocab().items() - own.get_added_vocab().items()
    return not ordinary or (
        data.tokenizer != "bytes" and ordinary <= _load_tokenizer(config, data).get_vocab().items()
    )


def _size(tokenizer: Any, data: DataShape) -> int:
    return max(*tokenizer.get_vocab().values(), *data.added_tokens) + 1
