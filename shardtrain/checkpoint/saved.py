"""Trained weights from a run, a checkpoint or an exported folder, all in one form."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardtrain.checkpoint.carried import read_carried
from shardtrain.checkpoint.checksums import Damaged
from shardtrain.checkpoint.export.adapters import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    ADAPTER_PREFIX,
    SavedAdapter,
    is_in_plain_model,
)
from shardtrain.checkpoint.export.contents import adapters_in
from shardtrain.checkpoint.export.description import describe, read_configs, read_description
from shardtrain.checkpoint.folder import CheckpointFolder
from shardtrain.checkpoint.format import (
    ASSETS,
    BUFFER,
    EXTRA_STATE,
    INDEX,
    MANIFEST,
    ORIGIN,
    StoredDescription,
)
from shardtrain.checkpoint.manifest import AdapterRecord, read_base
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.distributed.world import Group
from shardtrain.errors import ShardtrainError, UserError
from shardtrain.hf.files import read_json, weight_files
from shardtrain.hf.internals import LORA_DOWN, factor_names, key_in_adapter_file, magnitude_name, plain_name
from shardtrain.storage import as_path, local_copy, path_or_file
from shardtrain.terminal import log
from shardtrain.weights.files import tensors_in
from shardtrain.weights.frozen_base import FrozenBase
from shardtrain.weights.lazy import LazyTensor

_BEYOND_PLAIN_LORA = """alora_invocation_tokens alpha_pattern arrow_config kasa_config layer_replication
    lora_bias monteclora_config rank_pattern target_parameters trainable_token_indices use_bdlora use_dora
    use_qalora use_rslora"""
# peft's other ways to start an adapter, such as PiSSA, also change the weights under it at every load.
_PLAIN_STARTS = (True, False, "eva", "gaussian", "mica", "nora", "orthogonal")
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.h5", "*.msgpack", "*.onnx*")


@dataclass(frozen=True)
class SavedWeights:
    """Names are those of the model without adapters."""

    path: Path
    tensors: dict[str, LazyTensor]
    assets: Path  # a local folder with the tokenizer and the classes
    settings: dict[str, Any]  # a few keys of the recipe that trained it, if they are known
    configs: dict[str, Any]  # transformers', by the name of their file
    step: int | None = None
    extra_state: dict[str, Any] = field(default_factory=dict)
    adapters: dict[str, SavedAdapter] = field(default_factory=dict)  # by the weight that each adapts
    base: FrozenBase | None = None
    lacks_base: bool = False  # `tensors` has only what was trained beside the adapters
    base_name: str | None = None  # as peft recorded it, with no hash
    quantized: dict[str, list[Any]] = field(default_factory=dict)  # the adapters' base, in a run in 4 bits


def open_saved(path: Path, ranks: Group | None = None) -> SavedWeights:
    """`ranks`, which all call this, share the checking of a checkpoint."""
    path = as_path(path)
    if not path.is_dir():
        problem = "is not a folder" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}. Name a run, a checkpoint or an exported folder.")
    if (path / ADAPTER_FILE).is_file() and not (path / "model.safetensors").is_file():
        return _from_adapter(path)
    if files := weight_files(str(path)):
        return _from_export(path, files)
    if (path / MANIFEST).exists() or (path / INDEX).exists():
        return _from_checkpoint(path, ranks)
    return _from_run(path, ranks)


def _from_run(path: Path, ranks: Group | None) -> SavedWeights:
    """Its checkpoint stands in for a `final/` that lacks something: a base model, or a description."""
    final, published = path / "final", CheckpointFolder(path).published()
    if ranks is not None:  # the run may be writing
        published = ranks.gather(published)[0]
    if final.is_dir():
        saved = open_saved(final, ranks)
        if not published or (saved.settings and not saved.lacks_base):
            return saved
    elif published:
        log.warning(f"{path} has not finished. Taking its newest checkpoint, of step {max(published)}.")
    else:
        raise UserError(f"{path} has no weights. Name a run, a checkpoint or an exported folder.")
    return _from_checkpoint(published[max(published)], ranks)


def _from_checkpoint(path: Path, ranks: Group | None) -> SavedWeights:
    checkpoint = open_verified(path, ranks)
    manifest, model = checkpoint.manifest, checkpoint.manifest.model
    tensors = {
        name: LazyTensor(
            torch.Size(model.shapes[stored]), torch.float32, partial(checkpoint.read_range, stored)
        )
        for name, stored in model.stored_as.items()
        if stored not in model.borrowed
    }
    tensors |= {name: LazyTensor.of(x) for name, x in checkpoint.read_tensors(BUFFER).items()}
    adapters = {plain_name(weight): adapter for weight, adapter in adapters_in(model, tensors).items()}
    if adapters:
        tensors = {plain_name(name): tensor for name, tensor in tensors.items() if is_in_plain_model(name)}
    return SavedWeights(
        path,
        read_carried(path / ASSETS) | tensors,
        assets=checkpoint.assets,
        settings=describe(manifest, path, with_adapters=False)["settings"],
        configs=read_configs(checkpoint.assets),
        step=manifest.progress.step,
        extra_state=checkpoint.read_tensors(EXTRA_STATE),
        adapters=adapters,
        base=model.base,
        lacks_base=bool(model.borrowed),
        quantized=manifest.values.get(ORIGIN, {}).get("quantized", {}),
    )


def open_verified(path: Path, ranks: Group | None) -> Checkpoint:
    """All ranks share the checking, and get the same answer."""
    damage = None
    try:
        checkpoint = Checkpoint(path)
        checkpoint.verify(*((ranks.index, ranks.size) if ranks else ()))
    except Damaged as error:
        damage = str(error)
    for message in filter(None, ranks.gather(damage) if ranks else [damage]):
        raise Damaged(message)
    return checkpoint


def _from_export(path: Path, files: list[Path]) -> SavedWeights:
    tensors, description = tensors_in(files), read_description(files[0])
    extra_state = {
        name: tensors.pop(name).whole() for name in list(tensors) if name.split(".")[-1] == "_extra_state"
    }
    if (others := path / "extra_state.pt").exists():
        try:
            with path_or_file(others) as file:
                extra_state |= torch.load(file, map_location="cpu", weights_only=True)
        except ShardtrainError:
            raise
        except Exception as error:  # torch's reader and its unpickler each have their own types
            raise UserError(
                f"{others} holds more than tensors and plain values. Name a checkpoint."
            ) from error
    settings, step = (description["settings"], description.get("step")) if description else ({}, None)
    assets = local_copy(path, without=_WEIGHTS)
    return SavedWeights(path, tensors, assets, settings, read_configs(assets), step, extra_state)


def _from_adapter(path: Path) -> SavedWeights:
    tensors = {key.removeprefix(ADAPTER_PREFIX): x for key, x in tensors_in([path / ADAPTER_FILE]).items()}
    config = read_json(path / ADAPTER_CONFIG)
    description = read_description(path / ADAPTER_FILE) or _describe_as_peft(path, config, tensors)
    adapters = {}
    for layer, stored in description["adapters"].items():
        up, down = (tensors.pop(key_in_adapter_file(name)) for name in factor_names(layer))
        magnitude = tensors.pop(key_in_adapter_file(magnitude_name(layer)), None)
        record = AdapterRecord(stored["scale"], stored["transposed"], stored["weight"])
        adapters[plain_name(record.weight)] = SavedAdapter(record, up, down, magnitude)
    return SavedWeights(
        path,
        {plain_name(name): tensor for name, tensor in tensors.items()},
        assets=local_copy(path, without=_WEIGHTS),
        settings=description["settings"],
        configs=description["configs"],
        step=description.get("step"),
        adapters=adapters,
        base=read_base(description["base"]),
        lacks_base=True,
        quantized=description.get("quantized", {}),
        base_name="@".join(filter(None, map(config.get, ("base_model_name_or_path", "revision")))) or None,
    )


def _describe_as_peft(
    path: Path, config: dict[str, Any], tensors: dict[str, LazyTensor]
) -> StoredDescription:
    beyond = ["peft_type"] if config.get("peft_type") != "LORA" else []
    beyond += [key for key in _BEYOND_PLAIN_LORA.split() if config.get(key)]
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        beyond.append("init_lora_weights")
    if beyond:
        raise UserError(
            f"{path / ADAPTER_CONFIG} sets {beyond[0]}, and only plain LoRA can be read. Merge the adapter "
            "into its model first, with peft's merge_and_unload. shardtrain's own runs take export --merge."
        )
    scale, transposed = config["lora_alpha"] / config["r"], config.get("fan_in_fan_out", False)
    layers = [name.partition(LORA_DOWN)[0] for name in tensors if name.endswith(f"{LORA_DOWN}weight")]
    return {
        "format": 1,
        "settings": {},
        "adapters": {
            name: {"scale": scale, "transposed": transposed, "weight": f"{name}.weight"} for name in layers
        },
        "base": None,
        "configs": {},
    }
