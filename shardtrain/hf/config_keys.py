"""Finding misspelt keys of `model.args`. A new config keeps any key, and leaves the default in force."""

import copy
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from shardtrain.config.problems import did_you_mean
from shardtrain.config.schema.model import ModelConfig
from shardtrain.errors import UserError
from shardtrain.extras import require


def require_known_keys(config: ModelConfig, model: Any) -> None:
    """An undeclared key, such as `head_dim` in Qwen2, is known if the model is seen to read it."""
    if not config.architecture:
        return
    kind = require("transformers", "hf").CONFIG_MAPPING[config.architecture]
    for where, part, key, args in _undeclared(kind, config.args, "model.args"):
        if not _shapes_the_config(part, key, args) and not _is_read(model, part, key):
            hint = did_you_mean(key, declared_keys(part))
            for name, inner in part.sub_configs.items():
                hint = f" It belongs under {where}.{name}." if key in declared_keys(inner) else hint
            raise UserError(f"{where}.{key}: a {part.model_type} config has no such key.{hint}")


def declared_keys(kind: Any) -> set[str]:
    if not hasattr(kind, "attribute_map"):  # AutoConfig, for a part of any type
        return set()
    declared = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    keys = {*(field.name for field in declared), *inspect.signature(kind.__init__).parameters}
    # Every config takes these, and keeps them under other names.
    keys |= {*kind.attribute_map, "attn_implementation", "experts_implementation", "num_labels"}
    keys |= {"rope_theta", "rope_scaling", "partial_rotary_factor"} if "rope_parameters" in keys else set()
    return keys - {"self", "args", "kwargs"}


def _undeclared(kind: Any, args: Mapping[str, Any], where: str) -> Iterator[tuple[str, Any, str, Any]]:
    for key, value in args.items():
        if key not in declared_keys(kind):
            yield where, kind, key, args
        elif declared_keys(kind.sub_configs.get(key)) and value and "model_type" not in value:
            yield from _undeclared(kind.sub_configs[key], value, f"{where}.{key}")


def _shapes_the_config(kind: Any, key: str, args: Mapping[str, Any]) -> bool:
    """Whether its constructor takes the key in. It also drops the settings of `generate`, to no effect."""
    try:
        given = kind(**copy.deepcopy(args)).to_dict()
        without = kind(**copy.deepcopy({name: args[name] for name in args if name != key})).to_dict()
    except Exception:  # the other keys need this one
        return True
    is_taken = key not in given and not hasattr(require("transformers", "hf").GenerationConfig(), key)
    return is_taken or given | {key: None} != without | {key: None}


def _is_read(model: Any, kind: Any, key: str) -> bool:
    """From a config of this kind, while a weightless twin of the model is built and run."""
    names: set[str] = set()

    def noting(config: Any, name: str) -> Any:
        names.add(name)
        return kind.__getattribute__(config, name)

    config = copy.deepcopy(model.config)
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if type(part) is kind:  # the auto classes go by its name
            part.__class__ = type(kind.__name__, (kind,), {"__getattribute__": noting})
    with torch.device("meta"), suppress(Exception):  # it runs until it needs a value
        twin = type(model)(config)
        if key not in names:
            twin(ids := torch.zeros(1, 2, dtype=torch.long), labels=ids)
    return key in names
