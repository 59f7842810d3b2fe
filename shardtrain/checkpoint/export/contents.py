"""Which tensors an export holds, and under which names. No value is read here."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardtrain.checkpoint.export.adapters import (
    ADAPTER_CONFIG,
    ADAPTER_PREFIX,
    SavedAdapter,
    is_in_plain_model,
)
from shardtrain.checkpoint.export.description import read_configs
from shardtrain.checkpoint.format import ASSETS
from shardtrain.checkpoint.manifest import ModelRecord
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.errors import RunError
from shardtrain.hf.files import read_json
from shardtrain.hf.internals import (
    factor_names,
    is_in_adapter,
    key_in_adapter_file,
    magnitude_name,
    plain_name,
)
from shardtrain.hf.saving import StockClass
from shardtrain.storage import as_path
from shardtrain.terminal import log
from shardtrain.weights.four_bit import Quantization, rounded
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


def adapters_in(model: ModelRecord, tensors: Tensors) -> dict[str, SavedAdapter]:
    """By the weight that each adapts."""
    return {
        record.weight: SavedAdapter(record, tensors[up], tensors[down], tensors.get(magnitude_name(layer)))
        for layer, record in model.adapters.items()
        for up, down in [factor_names(layer)]
    }


def as_quantized(tensors: Tensors, quantized: Mapping[str, Sequence[Any]]) -> Tensors:
    """With the values that a run in 4 bits computed with. `quantized` is as a checkpoint stores it."""
    return {
        name: rounded(x, Quantization(*how)) if (how := quantized.get(plain_name(name))) else x
        for name, x in tensors.items()
    }


def merged(model: ModelRecord, tensors: Tensors) -> Tensors:
    """The model without adapters, with those folded into its weights."""
    if not model.adapters:
        return tensors

    adapters = adapters_in(model, tensors)
    return {
        plain_name(name): adapters[stored].folded_into(x) if stored in adapters else x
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
    tensors = merged(model, tensors)
    if (stock := _stock_class(assets, identity, dtype)) is None:
        return in_dtype(tensors, dtype) | carried
    if not (problems := stock.strangers(tensors)):
        aliases = {plain_name(name): plain_name(first) for name, first in model.aliases.items()}
        saved = stock.as_saved(tensors, aliases, carried, source_keys)
        if not (problems := stock.misfits(saved)):
            return saved
    message = f"transformers would not load the export as a {stock.name}: {_first_few(problems)}."
    if not identity.get("model.factory"):
        raise RunError(message)
    log.warning(f"model.factory: {message} It keeps the names of the factory's own model.")
    return in_dtype(tensors, dtype) | carried


def adapter_of(
    model: ModelRecord,
    tensors: Tensors,
    trained: Collection[str],
    assets: Path,
    identity: Mapping[str, Any],
    dtype: torch.dtype,
) -> tuple[Tensors, dict[str, Any]]:
    """The adapters with whatever else was trained, such as a head; and peft's config for them."""
    config = read_json(assets / ADAPTER_CONFIG)
    names = [name for name in model.shapes if is_in_adapter(name) or name in trained]
    # peft trains a copy of a whole module, which is tied to nothing. So each name gets the tensor.
    whole = config.get("modules_to_save") or []
    for first in set(trained).intersection(model.aliases.values()):
        tied = [name for name, stored in model.stored_as.items() if stored == first]
        if any(f".{module}." in f".{name}" for module in whole for name in tied):
            names += tied
            modules = (plain_name(name).rpartition(".")[0] for name in tied)
            config["modules_to_save"] = sorted({*config["modules_to_save"], *modules})
    saved = in_dtype({name: tensors[name] for name in names}, dtype)
    saved |= {name: x for name, x in tensors.items() if name.endswith(_RUNNING_STATISTICS)}
    saved = {ADAPTER_PREFIX + key_in_adapter_file(name): tensor for name, tensor in saved.items()}
    stock = None if identity.get("model.factory") else _stock_class(assets, identity, dtype)
    if stock and (problems := stock.adapter_misfits(config, saved)):
        raise RunError(
            f"peft would not load the adapter into a {stock.name}: {_first_few(problems)}. "
            "Name other layers in model.lora.target_modules."
        )
    return saved, config


def within_fp16(model: ModelRecord, tensors: Tensors) -> Tensors:
    """The same tensors, which refuse to give a weight or a statistic that fp16 would make infinite."""

    def read(name: str, start: int, stop: int) -> Tensor:
        if ((values := tensors[name].read(start, stop)).abs() > torch.finfo(torch.float16).max).any():
            raise RunError(
                f"{name} reaches {values.abs().max():.3g}, which fp16 cannot hold. The checkpoint is whole: "
                "export it in bf16 or fp32."
            )
        return values

    learnt = {*model.stored_as, *(name for name in tensors if name.endswith(_RUNNING_STATISTICS))}
    return tensors | {name: replace(tensors[name], read=partial(read, name)) for name in learnt}


def _stock_class(assets: Path, identity: Mapping[str, Any], dtype: torch.dtype) -> StockClass | None:
    """None for a model with code of its own: its class is the very one whose names the run has."""
    config = read_configs(assets).get("config.json", {})
    has_own_code = identity.get("model.trust_remote_code") and "auto_map" in config
    return None if has_own_code else StockClass.named_in(config, dtype)


def _first_few(problems: list[str]) -> str:
    more = f", and {len(problems) - _NAMED} more" if len(problems) > _NAMED else ""
    return "; ".join(problems[:_NAMED]) + more


def needs_whole_model(checkpoint: Checkpoint) -> bool:
    """An adapter's config cannot name a factory's model or a random one, hold labels, or change its base."""
    model, identity = checkpoint.manifest.model, checkpoint.manifest.identity
    if not model.adapters:
        return False
    config = read_configs(checkpoint.path / ASSETS).get("config.json", {})
    if identity.get("model.factory") or "Classification" in (config.get("architectures") or [""])[0]:
        return True
    changed = identity.get("model.args") or {}
    if identity.get("model.init_from") and model.base:
        of_base = read_configs(as_path(model.base.folder)).get("config.json", config)
        changed = {key: None for key in config.keys() & of_base.keys() if config[key] != of_base[key]}
    elif not identity.get("model.hf") or identity.get("model.pretrained") is False:
        return not identity.get("model.init_from")
    return not all(any(part in key for part in _NOT_AT_INFERENCE + _BOOKKEEPING) for key in changed)
