"""Which tensors an export holds, and under which names. No value is read here."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardtrain.checkpoint.export.adapters import (
    ADAPTER_CONFIG,
    ADAPTER_PREFIX,
    fold_,
    is_in_plain_model,
)
from shardtrain.checkpoint.export.description import read_configs, read_json
from shardtrain.checkpoint.format import ASSETS, BUFFER, ORIGIN
from shardtrain.checkpoint.manifest import ModelRecord
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.errors import RunError
from shardtrain.hf.internals import TRAINED_COPY, factor_names, is_in_adapter, plain_name
from shardtrain.hf.saving import StockClass
from shardtrain.terminal import log
from shardtrain.weights.lazy import LazyTensor

Tensors = dict[str, LazyTensor]

_RUNNING_STATISTICS = (".running_mean", ".running_var")
# Parts of the config keys that matter only to training, or that a loader finds out from the adapter.
_NOT_AT_INFERENCE = ("drop", "_implementation", "use_cache", "router_logits", "_loss_coef", "vocab_size")
_BOOKKEEPING = ("dtype", "transformers_version", "_token_id")
_NAMED = 5  # tensors in a message


def stored_tensors(
    model: ModelRecord, read: Callable[[str, int, int], Tensor], buffers: Mapping[str, Tensor]
) -> Tensors:
    """Under the names of the `state_dict()` of the model that was trained."""
    parameters = {
        name: LazyTensor(torch.Size(model.shapes[stored]), torch.float32, partial(read, stored))
        for name, stored in model.stored_as.items()
    }
    return parameters | {name: LazyTensor.of(buffer) for name, buffer in buffers.items()}


def merged(model: ModelRecord, tensors: Tensors) -> Tensors:
    """The model without adapters, with those folded into its weights."""
    if not model.adapters:
        return tensors

    def read(layer: str, start: int, stop: int) -> Tensor:
        adapter, (up, down) = model.adapters[layer], (tensors[name].whole() for name in factor_names(layer))
        weight = tensors[adapter.weight]
        return fold_(weight.read(start, stop), start, weight.shape, up, down, adapter)

    layers = {adapter.weight: layer for layer, adapter in model.adapters.items()}
    return {
        plain_name(name): replace(x, read=partial(read, layers[stored])) if stored in layers else x
        for name, x in tensors.items()
        if is_in_plain_model(name)
        for stored in [model.aliases.get(name, name)]
    }


def in_dtype(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    return {name: x.to(dtype) if x.dtype.is_floating_point else x for name, x in tensors.items()}


def whole_model(
    model: ModelRecord,
    tensors: Tensors,
    carried: Tensors,
    assets: Path,
    identity: Mapping[str, Any],
    source_keys: Collection[str] | None,
    dtype: torch.dtype,
) -> Tensors:
    """As `save_pretrained` would write it, and checked against its class. Other models keep their names."""
    tensors, config = merged(model, tensors), read_configs(assets).get("config.json", {})
    has_own_code = identity.get("model.trust_remote_code") and "auto_map" in config
    if has_own_code or (stock := StockClass.named_in(config, dtype)) is None:
        return in_dtype(tensors, dtype) | carried
    if not (problems := stock.strangers(tensors)):
        aliases = {plain_name(name): plain_name(first) for name, first in model.aliases.items()}
        saved = stock.as_saved(tensors, aliases, carried, source_keys)
        if not (problems := stock.misfits(saved)):
            return saved
    more = f", and {len(problems) - _NAMED} more" if len(problems) > _NAMED else ""
    named = "; ".join(problems[:_NAMED])
    message = f"transformers would not load the export as a {stock.name}: {named}{more}."
    if not identity.get("model.factory"):
        raise RunError(message)
    log.warning(f"model.factory: {message} It keeps the names of the factory's own model.")
    return in_dtype(tensors, dtype) | carried


def adapter_of(checkpoint: Checkpoint, dtype: torch.dtype) -> tuple[Tensors, dict[str, Any]]:
    """The adapters with whatever else was trained, such as a head; and peft's config for them."""
    model, buffers = checkpoint.manifest.model, checkpoint.read_tensors(BUFFER)
    tensors = stored_tensors(model, checkpoint.read_range, buffers)
    config = read_json(checkpoint.path / ASSETS / ADAPTER_CONFIG)
    if keys := checkpoint.manifest.values.get(ORIGIN, {}).get("peft_keys"):
        return in_dtype({key: tensors[name] for key, name in keys.items()}, dtype), config

    trained = set(checkpoint.manifest.trained)
    names = [name for name in model.shapes if is_in_adapter(name) or name in trained]
    # peft trains a copy of a whole module, which is tied to nothing. So each name gets the tensor.
    whole = config.get("modules_to_save") or []
    for first in trained.intersection(model.aliases.values()):
        tied = [name for name, stored in model.stored_as.items() if stored == first]
        if any(f".{module}." in f".{name}" for module in whole for name in tied):
            names += tied
            modules = (plain_name(name).rpartition(".")[0] for name in tied)
            config["modules_to_save"] = sorted({*config["modules_to_save"], *modules})
    saved = in_dtype({name: tensors[name] for name in names}, dtype)
    saved |= {name: tensors[name] for name in buffers if name.endswith(_RUNNING_STATISTICS)}
    keys = {name: name.replace(TRAINED_COPY, ".").replace(".default.", ".") for name in saved}
    return {ADAPTER_PREFIX + keys[name]: tensor for name, tensor in saved.items()}, config


def needs_whole_model(checkpoint: Checkpoint) -> bool:
    """An adapter's config can neither name a factory's model, hold labels, nor change its base's config."""
    model, identity = checkpoint.manifest.model, checkpoint.manifest.identity
    if not model.adapters:
        return False
    config = read_configs(checkpoint.path / ASSETS).get("config.json", {})
    if identity.get("model.factory") or "Classification" in (config.get("architectures") or [""])[0]:
        return True
    changed = identity.get("model.args") or {}
    if identity.get("model.init_from") and model.base:
        of_base = read_configs(Path(model.base.folder)).get("config.json", config)
        changed = {key: None for key in config.keys() & of_base.keys() if config[key] != of_base[key]}
    elif not identity.get("model.hf"):
        return False
    return not all(any(part in key for part in _NOT_AT_INFERENCE + _BOOKKEEPING) for key in changed)
