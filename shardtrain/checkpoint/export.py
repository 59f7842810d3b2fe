"""Whole weights out of a checkpoint's ranges, a little at a time."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from shardtrain.checkpoint.folder import publish
from shardtrain.checkpoint.format import ASSETS, BUFFER, EXTRA_STATE
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.tensor_file import Entry, TensorFile
from shardtrain.errors import RunError, UserError

# peft keeps a module that it trains whole beside the frozen original, under these names.
_TRAINED_COPY, _ORIGINAL = ".modules_to_save.default.", ".original_module."


class Export:
    """What a folder of weights is to hold: a LoRA run's adapter, unless `merge` folds that into the model."""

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
        self._adapter_only = bool(self._model.adapters) and not merge
        if self._adapter_only:
            self._entries = {"adapter_model.safetensors": self._adapter_entries()}
        else:
            self._entries = _split(self._model_entries(), file_bytes)
        self.files = {name: TensorFile(entries) for name, entries in self._entries.items()}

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
        publish(draft, target)

    def _model_entries(self) -> dict[str, Entry]:
        model = self._model
        entries = {
            name: Entry(model.shapes[stored], self._dtype, partial(self._read_merged, stored))
            for name, stored in ({name: name for name in model.shapes} | model.aliases).items()
        }
        for name, buffer in self.checkpoint.read_tensors(BUFFER).items():
            entries[name] = Entry.of(buffer, self._dtype if buffer.is_floating_point() else None)
        entries |= {name: Entry.of(state) for name, state in self._extra.items() if isinstance(state, Tensor)}
        if not model.adapters:
            return entries
        return {
            name.replace(".base_layer", "").replace(_TRAINED_COPY, "."): entry
            for name, entry in entries.items()
            if ".lora_" not in name and _ORIGINAL not in name
        }

    def _adapter_entries(self) -> dict[str, Entry]:
        """The adapters, and whatever else was trained, such as a head."""
        trained = set(self.checkpoint.manifest.trained)
        return {
            f"base_model.model.{name.replace(_TRAINED_COPY, '.').replace('.default.', '.')}": Entry(
                shape, self._dtype, partial(self.checkpoint.read_range, name)
            )
            for name, shape in self._model.shapes.items()
            if ".lora_" in name or name in trained
        }

    def _read_merged(self, name: str, start: int, stop: int) -> Tensor:
        weight = self.checkpoint.read_range(name, start, stop)
        if (layer := self._adapter_of.get(name)) is None:
            return weight
        adapter, (*stack, height, width) = self._model.adapters[layer], self._model.shapes[name]
        up, down = (self.checkpoint.read_weight(f"{layer}.lora_{half}.default.weight") for half in "BA")
        experts, size = stack[0] if stack else 1, height * width
        for expert in range(start // size, -(-stop // size)):  # as peft lays out their factors
            own_up, own_down = up[:, expert::experts], down.chunk(experts)[expert]
            left, right = (own_down.T, own_up.T) if adapter.transposed else (own_up, own_down)
            low, high = max(start - expert * size, 0), min(stop - expert * size, size)
            rows = left[low // width : -(-high // width)] @ right
            target = weight.narrow(0, expert * size + low - start, high - low)
            target.add_(rows.view(-1).narrow(0, low % width, high - low), alpha=adapter.scale)
        return weight

    def _copy_assets(self, folder: Path) -> None:
        left_out = (
            ("config.json", "generation_config.json") if self._adapter_only else ("adapter_config.json",)
        )
        if (assets := self.checkpoint.path / ASSETS).is_dir():
            shutil.copytree(assets, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(*left_out))
        if (path := folder / "config.json").exists():
            config = json.loads(path.read_bytes()) | {"dtype": str(self._dtype).removeprefix("torch.")}
            path.write_text(json.dumps(config, indent=2), encoding="utf-8")


def draft_of(target: Path) -> Path:
    return target.with_name(f".writing-{target.name}")


@contextmanager
def removed_on_failure(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        shutil.rmtree(draft_of(target), ignore_errors=True)
        raise RunError(f"Cannot write {target}: {error}") from error


def _split(entries: dict[str, Entry], file_bytes: int | None) -> dict[str, dict[str, Entry]]:
    files: list[dict[str, Entry]] = [{}]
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
