"""Whole weights out of a checkpoint's ranges, in one process and one tensor at a time."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from shardtrain.checkpoint.folder import publish
from shardtrain.checkpoint.manifest import ASSETS
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.errors import RunError, UserError


@dataclass(frozen=True)
class _Entry:
    shape: list[int]
    dtype: torch.dtype
    read: Callable[[], Tensor]

    @property
    def size(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


def export_weights(
    checkpoint: Checkpoint,
    target: Path,
    dtype: torch.dtype = torch.float32,
    merge: bool = False,
    file_bytes: int | None = None,
) -> None:
    """Create the folder `target`. It holds a LoRA run's adapter, unless `merge` folds that into the model."""
    has_adapters = bool(checkpoint.manifest.model.adapters)
    if merge and not has_adapters:
        raise UserError(f"--merge: {checkpoint.path} has no LoRA adapters.")
    adapter_only = has_adapters and not merge
    draft = target.with_name(f".writing-{target.name}")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        if adapter_only:
            _write_file(draft / "adapter_model.safetensors", _adapter_entries(checkpoint, dtype))
        else:
            _write_model(draft, _model_entries(checkpoint, dtype), file_bytes)
        _copy_assets(checkpoint, draft, dtype, adapter_only)
        publish(draft, target)
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise RunError(f"Cannot write {target}: {error}") from error


def _model_entries(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, _Entry]:
    model = checkpoint.manifest.model

    def read(name: str) -> Tensor:
        weight, layer = checkpoint.read_weight(name), name.removesuffix(".base_layer.weight")
        if adapter := model.adapters.get(layer):
            up, down = (checkpoint.read_weight(f"{layer}.lora_{half}.default.weight") for half in "BA")
            (weight.T if adapter.transposed else weight).add_(up @ down, alpha=adapter.scale)
        return weight

    entries = {
        name: _Entry(model.shapes[stored], dtype, partial(read, stored))
        for name, stored in ({name: name for name in model.shapes} | model.aliases).items()
    }
    for name, buffer in checkpoint.read_buffers().items():
        entries[name] = _Entry(
            list(buffer.shape), dtype if buffer.is_floating_point() else buffer.dtype, buffer.clone
        )
    if model.adapters:
        return {name.replace(".base_layer.", "."): e for name, e in entries.items() if ".lora_" not in name}
    return entries


def _adapter_entries(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, _Entry]:
    return {
        f"base_model.model.{name.replace('.default.', '.')}": _Entry(
            shape, dtype, partial(checkpoint.read_weight, name)
        )
        for name, shape in checkpoint.manifest.model.shapes.items()
        if ".lora_" in name
    }


def _write_model(folder: Path, entries: dict[str, _Entry], file_bytes: int | None) -> None:
    files: list[dict[str, _Entry]] = [{}]
    for name, entry in entries.items():
        if file_bytes and files[-1] and sum(e.size for e in files[-1].values()) + entry.size > file_bytes:
            files.append({})
        files[-1][name] = entry
    if len(files) == 1:
        _write_file(folder / "model.safetensors", entries)
        return
    weight_map: dict[str, str] = {}
    for number, members in enumerate(files, 1):
        _write_file(path := folder / f"model-{number:05d}-of-{len(files):05d}.safetensors", members)
        weight_map |= dict.fromkeys(members, path.name)
    index = {"metadata": {"total_size": sum(e.size for e in entries.values())}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1), encoding="utf-8")


def _write_file(path: Path, entries: dict[str, _Entry]) -> None:
    """The library wants all of a file's tensors in memory at once, and `final/` is one file of any size."""
    ordered = sorted(entries.items(), key=lambda item: -item[1].dtype.itemsize)  # keeps every tensor aligned
    codes = {dtype: _dtype_code(dtype) for dtype in {entry.dtype for entry in entries.values()}}
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, entry in ordered:
        header[name] = {
            "dtype": codes[entry.dtype],
            "shape": entry.shape,
            "data_offsets": [offset, offset + entry.size],
        }
        offset += entry.size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, entry in ordered:
            file.write(entry.read().to(entry.dtype).reshape(-1).view(torch.uint8).numpy().data)


def _dtype_code(dtype: torch.dtype) -> str:
    return json.loads(save({"probe": torch.empty(0, dtype=dtype)})[8:])["probe"]["dtype"]


def _copy_assets(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype, adapter_only: bool) -> None:
    left_out = ("config.json", "generation_config.json") if adapter_only else ("adapter_config.json",)
    if (assets := checkpoint.path / ASSETS).is_dir():
        shutil.copytree(assets, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(*left_out))
    if (path := folder / "config.json").exists():
        config = json.loads(path.read_bytes()) | {"dtype": str(dtype).removeprefix("torch.")}
        path.write_text(json.dumps(config, indent=2), encoding="utf-8")
