"""Whole weights out of a checkpoint's ranges, a little at a time."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from shardtrain.checkpoint.export.adapters import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    ADAPTER_PREFIX,
    TRAINED_COPY,
    factor_names,
    fold_,
    is_in_plain_model,
    plain_name,
)
from shardtrain.checkpoint.export.description import as_metadata, describe, read_configs
from shardtrain.checkpoint.folder import publish
from shardtrain.checkpoint.format import ASSETS, BUFFER, EXTRA_STATE
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.errors import RunError, UserError
from shardtrain.weights.safetensors_file import TensorEntry, TensorFile

ADAPTER_FOLDER = "adapter"
_RUNNING_STATISTICS = (".running_mean", ".running_var")


class Export:
    """What a folder of weights is to hold: a LoRA run's adapter, unless `merge` folds that into the model.

    An adapter that would not load by itself is folded in anyway, and kept in a folder beside the model.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: torch.dtype = torch.float32,
        merge: bool = False,
        file_bytes: int | None = None,
    ) -> None:
        self.checkpoint, self._model, self._dtype = checkpoint, checkpoint.manifest.model, dtype
        if merge and not self._model.adapters:
            raise UserError(f"--merge: {checkpoint.path} has no LoRA adapters.")
        self._adapter_of = {adapter.weight: layer for layer, adapter in self._model.adapters.items()}
        self._extra = checkpoint.read_tensors(EXTRA_STATE)
        self._with_adapter = not merge and needs_whole_model(checkpoint)
        self._adapter_only = bool(self._model.adapters) and not merge and not self._with_adapter
        if self._adapter_only:
            self._entries = {ADAPTER_FILE: self._adapter_entries()}
        else:
            self._entries = _split(self._model_entries(), file_bytes)
        metadata = as_metadata(describe(checkpoint.manifest, checkpoint.path, self._adapter_only))
        self.files = {name: TensorFile(entries, metadata) for name, entries in self._entries.items()}

    def write(self, target: Path) -> None:
        """Create the folder `target`, in this process alone."""
        shutil.rmtree(draft := draft_of(target), ignore_errors=True)
        with removed_on_failure(target):
            draft.mkdir(parents=True)
            for name, file in self.files.items():
                with (draft / name).open("wb") as output:
                    output.writelines(file.chunks())
            self.finish(target)

    def finish(self, target: Path) -> None:
        """Once the draft has the weights: add the small files, and give it its name."""
        draft = draft_of(target)
        if len(self.files) > 1:
            size = sum(entry.size for entries in self._entries.values() for entry in entries.values())
            weight_map = {key: name for name, entries in self._entries.items() for key in entries}
            index = json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=1)
            (draft / "model.safetensors.index.json").write_text(index, encoding="utf-8")
        if others := {name: state for name, state in self._extra.items() if not isinstance(state, Tensor)}:
            torch.save(others, draft / "extra_state.pt")  # safetensors holds only tensors
        self._copy_assets(draft)
        if self._with_adapter:
            self._write_adapter(draft / ADAPTER_FOLDER)
        publish(draft, target)

    def _model_entries(self) -> dict[str, TensorEntry]:
        model = self._model
        entries = {
            name: TensorEntry(model.shapes[stored], self._dtype, partial(self._read_merged, stored))
            for name, stored in model.stored_as.items()
        }
        for name, buffer in self.checkpoint.read_tensors(BUFFER).items():
            entries[name] = TensorEntry.of(buffer, self._dtype if buffer.is_floating_point() else None)
        entries |= {
            name: TensorEntry.of(state) for name, state in self._extra.items() if isinstance(state, Tensor)
        }
        if not model.adapters:
            return entries
        return {plain_name(name): entry for name, entry in entries.items() if is_in_plain_model(name)}

    def _adapter_entries(self) -> dict[str, TensorEntry]:
        """The adapters, and whatever else was trained, such as a head."""
        trained, buffers = set(self.checkpoint.manifest.trained), self.checkpoint.read_tensors(BUFFER)
        statistics = {name: buffer for name, buffer in buffers.items() if name.endswith(_RUNNING_STATISTICS)}
        return {ADAPTER_PREFIX + name: TensorEntry.of(buffer) for name, buffer in statistics.items()} | {
            f"{ADAPTER_PREFIX}{name.replace(TRAINED_COPY, '.').replace('.default.', '.')}": TensorEntry(
                shape, self._dtype, partial(self.checkpoint.read_range, name)
            )
            for name, shape in self._model.shapes.items()
            if ".lora_" in name or name in trained
        }

    def _write_adapter(self, folder: Path) -> None:
        source = self.checkpoint
        folder.mkdir(exist_ok=True)
        shutil.copy(source.path / ASSETS / ADAPTER_CONFIG, folder)
        metadata = as_metadata(describe(source.manifest, source.path, with_adapters=True))
        with (folder / ADAPTER_FILE).open("wb") as output:
            output.writelines(TensorFile(self._adapter_entries(), metadata).chunks())

    def _read_merged(self, name: str, start: int, stop: int) -> Tensor:
        weight = self.checkpoint.read_range(name, start, stop)
        if (layer := self._adapter_of.get(name)) is None:
            return weight
        up, down = map(self.checkpoint.read_weight, factor_names(layer))
        return fold_(weight, start, self._model.shapes[name], up, down, self._model.adapters[layer])

    def _copy_assets(self, folder: Path) -> None:
        left_out = (
            ("config.json", "generation_config.json") if self._adapter_only else ("adapter_config.json",)
        )
        if (assets := self.checkpoint.path / ASSETS).is_dir():
            shutil.copytree(assets, folder, dirs_exist_ok=True)
        for name in left_out:  # but not a subfolder's, such as the pooling's config.json
            (folder / name).unlink(missing_ok=True)
        if (path := folder / "config.json").exists():
            config = json.loads(path.read_bytes()) | {"dtype": str(self._dtype).removeprefix("torch.")}
            path.write_text(json.dumps(config, indent=2), encoding="utf-8")


def needs_whole_model(checkpoint: Checkpoint) -> bool:
    """An adapter's config can neither name a factory's model nor hold a classifier's labels."""
    if not checkpoint.manifest.model.adapters:
        return False
    classes = read_configs(checkpoint.path / ASSETS).get("config.json", {}).get("architectures") or [""]
    return bool(checkpoint.manifest.identity.get("model.factory")) or "Classification" in classes[0]


def draft_of(target: Path) -> Path:
    return target.with_name(f".writing-{target.name}")


@contextmanager
def removed_on_failure(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        shutil.rmtree(draft_of(target), ignore_errors=True)
        raise RunError(f"Cannot write {target}: {error}") from error


def _split(entries: dict[str, TensorEntry], file_bytes: int | None) -> dict[str, dict[str, TensorEntry]]:
    files: list[dict[str, TensorEntry]] = [{}]
    size = 0
    for name, entry in entries.items():
        if file_bytes and files[-1] and size + entry.size > file_bytes:
            files.append({})
            size = 0
        files[-1][name] = entry
        size += entry.size
    if len(files) == 1:
        return {"model.safetensors": entries}
    return {
        f"model-{number:05d}-of-{len(files):05d}.safetensors": file for number, file in enumerate(files, 1)
    }
