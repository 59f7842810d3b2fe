"""The transformers config that a recipe's `model` section describes."""

import dataclasses
import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardtrain.config.problems import did_you_mean
from shardtrain.config.schema.model import ModelConfig
from shardtrain.errors import UserError
from shardtrain.extras import require
from shardtrain.models.data_shape import DataShape

_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Every config takes these, and keeps them under other names.
_RENAMED = ("attn_implementation", "experts_implementation", "num_labels")
_ROTARY = ("rope_theta", "rope_scaling", "partial_rotary_factor")


def new_config(config: ModelConfig, data: DataShape) -> Any:
    """`model.architecture` with `model.args`. What those leave open about tokens comes from the data."""
    transformers = require("transformers", "hf")
    assert config.architecture is not None
    if config.architecture not in transformers.CONFIG_MAPPING:
        hint = did_you_mean(config.architecture, transformers.CONFIG_MAPPING.keys())
        raise UserError(f"model.architecture: transformers has no model type {config.architecture}.{hint}")
    kind = transformers.CONFIG_MAPPING[config.architecture]
    _require_known_keys(kind, config.args, "model.args")
    tokens = _token_settings(config, data)
    if "text_config" in kind.sub_configs:
        args = config.args | {"text_config": tokens | config.args.get("text_config", {})}
    else:
        args = {key: value for key, value in tokens.items() if key in _keys(kind)} | config.args
    try:
        return kind(**args)
    except Exception as error:  # the validators have their own types
        reason = " ".join(str(error).split())
        raise UserError(f"model.args: these make no {config.architecture} config: {reason}") from error


def stored_config(config: ModelConfig) -> Any:
    """The config of `model.hf`, with `model.args` in place of its own values."""
    try:
        architecture, unknown = require("transformers", "hf").AutoConfig.from_pretrained(
            config.hf, trust_remote_code=config.trust_remote_code, return_unused_kwargs=True, **config.args
        )
    except UserError:
        raise
    except Exception as error:  # the hub client and the config's validators each have their own types
        raise unusable(config, error) from error
    for key in config.args.keys() & unknown.keys():
        hint = did_you_mean(key, architecture.to_dict())
        raise UserError(f"model.args.{key}: a {architecture.model_type} config has no such key.{hint}")
    if getattr(architecture, "quantization_config", None):
        raise UserError(f"model.hf: {config.hf} is quantized. Name the unquantized model.")
    return architecture


def unusable(config: ModelConfig, error: Exception) -> UserError:
    if "trust_remote_code" in str(error):
        return UserError(
            f"model.hf: {config.hf} comes with its own Python code. "
            "If you trust it, set model.trust_remote_code: true."
        )
    reason = str(error).strip().partition("\n")[0]
    if config.architecture:
        return UserError(f"model.architecture: cannot build {config.architecture} from model.args: {reason}")
    return UserError(f"model.hf: cannot open {config.hf} as a causal language model: {reason}")


def _token_settings(config: ModelConfig, data: DataShape) -> dict[str, Any]:
    """A model type's default ids belong to its makers' tokenizer, and mean nothing in another."""
    if data.tokenizer not in (None, "bytes"):
        tokenizer = require("transformers", "hf").AutoTokenizer.from_pretrained(
            data.tokenizer, trust_remote_code=config.trust_remote_code
        )
        ids = {key: getattr(tokenizer, key) for key in _SPECIAL_TOKENS}
        if ids["pad_token_id"] in (ids["bos_token_id"], ids["eos_token_id"]):
            ids["pad_token_id"] = None  # the padding row is never trained, and this token is in the data
        return ids | {"vocab_size": max(max(tokenizer.get_vocab().values()) + 1, data.vocab_size or 0)}
    if vocab_size := 256 if data.tokenizer else data.vocab_size:
        return dict.fromkeys(_SPECIAL_TOKENS) | {"vocab_size": max(vocab_size, data.vocab_size or 0)}
    return {}


def _require_known_keys(kind: Any, args: Mapping[str, Any], where: str) -> None:
    """A config keeps any key that it is given, so a misspelt one would leave the default in force."""
    known = _keys(kind)
    for key, value in args.items():
        if key not in known and not _is_read_by_the_model(kind, key):
            hint = did_you_mean(key, known)
            for part, inner in kind.sub_configs.items():
                hint = f" It belongs under {where}.{part}." if key in _keys(inner) else hint
            raise UserError(f"{where}.{key}: a {kind.model_type} config has no such key.{hint}")
        if key in kind.sub_configs and not isinstance(value, Mapping | None):
            raise UserError(f"{where}.{key}: expected a mapping of that part's config keys.")
        if key in kind.sub_configs and value and "model_type" not in value and _keys(kind.sub_configs[key]):
            _require_known_keys(kind.sub_configs[key], value, f"{where}.{key}")


def _keys(kind: Any) -> set[str]:
    if not hasattr(kind, "attribute_map"):  # AutoConfig, for a part of any type
        return set()
    declared = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    keys = {*(field.name for field in declared), *inspect.signature(kind.__init__).parameters}
    keys |= {*kind.attribute_map, *_RENAMED, *(_ROTARY if "rope_parameters" in keys else ())}
    return keys - {"self", "args", "kwargs"}


def _is_read_by_the_model(kind: Any, key: str) -> bool:
    """Some keys are optional and undeclared, such as `head_dim` in Qwen2."""
    optional = re.compile(rf'(getattr\((self\.)?config, |kwargs\.(pop|get)\()"{re.escape(key)}"')
    folder = Path(inspect.getfile(kind)).parent
    sources = (*folder.glob("modeling_*.py"), *folder.glob("configuration_*.py"))
    return any(optional.search(source.read_text(encoding="utf-8")) for source in sources)
