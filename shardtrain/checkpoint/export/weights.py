"""A folder of whole weights out of a checkpoint's ranges, a little at a time."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardtrain.checkpoint.export.adapters import ADAPTER_CONFIG, ADAPTER_FILE
from shardtrain.checkpoint.export.card import model_card
from shardtrain.checkpoint.export.contents import (
    Tensors,
    adapter_of,
    as_quantized,
    in_dtype,
    needs_whole_model,
    stored_tensors,
    whole_model,
    within_fp16,
)
from shardtrain.checkpoint.export.description import HF_CONFIGS, as_metadata, describe
from shardtrain.checkpoint.folder import publish
from shardtrain.checkpoint.format import BUFFER, EXTRA_STATE, ORIGIN
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.errors import RunError, UserError
from shardtrain.hf.companions import with_dtype
from shardtrain.hf.files import read_json
from shardtrain.storage import is_remote, remove_tree, staged, write_file
from shardtrain.storage.path import INCOMPLETE
from shardtrain.weights.lazy import LazyTensor
from shardtrain.weights.safetensors_file import TensorFile, size_of

ADAPTER_FOLDER = "adapter"
FILE_BYTES = 50 * 10**9  # as in `save_pretrained`
REMOTE_FILE_BYTES = 5 * 10**9  # of a run's exports, since one rank uploads each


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
        unquantized: bool = False,
    ) -> None:
        """The base of a run in 4 bits is what it trained on, unless `unquantized` asks for its files' own."""
        self.checkpoint, self._dtype, manifest = checkpoint, dtype, checkpoint.manifest
        model, identity, trained = manifest.model, manifest.identity, set(manifest.trained)
        if merge and not model.adapters:
            raise UserError(f"--merge: {checkpoint.path} has no LoRA adapters.")
        self._assets, origin = checkpoint.assets, manifest.values.get(ORIGIN, {})
        self._extra = checkpoint.read_tensors(EXTRA_STATE)
        keeps_adapter = bool(model.adapters) and not merge
        self._adapter_only = keeps_adapter and not needs_whole_model(checkpoint)
        self._json: dict[str, Any] = {}  # these two by their paths in the folder
        self.files: dict[str, TensorFile] = {}
        stored = stored_tensors(model, checkpoint.read_range, checkpoint.read_tensors(BUFFER))
        self._quantized = origin.get("quantized", {})
        if unquantized and (self._adapter_only or not self._quantized):
            raise UserError("--unquantized: it is for merging the adapters of a run in 4 bits, with --merge.")
        self._is_rounded = bool(self._quantized) and not unquantized
        stored = as_quantized(stored, self._quantized) if self._is_rounded else stored
        if dtype == torch.float16:
            stored = within_fp16(model, stored)
        if not self._adapter_only:
            keys = origin.get("keys")
            tensors = whole_model(model, stored, checkpoint.carried(), self._assets, identity, keys, dtype)
            tensors |= {name: LazyTensor.of(x) for name, x in self._extra.items() if isinstance(x, Tensor)}
            self._add_model(tensors, file_bytes or FILE_BYTES)
        folder = f"{ADAPTER_FOLDER}/" if keeps_adapter and not self._adapter_only else ""
        if peft_keys := origin.get("peft_keys"):  # of a model that a factory wrapped
            tensors = in_dtype({key: stored[name] for key, name in peft_keys.items()}, dtype)
            self._add_adapter(folder, tensors, read_json(self._assets / ADAPTER_CONFIG))
        elif keeps_adapter:
            self._add_adapter(folder, *adapter_of(model, stored, trained, self._assets, identity, dtype))

    @property
    def merged_into(self) -> str | None:
        """In words: the base that the adapters are folded into, if they are."""
        model = self.checkpoint.manifest.model
        if self._adapter_only or not model.adapters:
            return None
        base = self.checkpoint.manifest.identity.get("model.hf") or "the run's own base"
        base = model.base.source if model.base else base
        if self._is_rounded:
            return f"the 4-bit weights of {base}, dequantized: those that they were trained on"
        if self._quantized:
            return f"the weights in the files of {base}, not rounded to 4 bits as they were in training"
        return f"the unquantized weights of {base}"

    def write(self, target: Path) -> None:
        """Create the folder `target`, in this process alone."""
        with removed_on_failure(target):
            self.begin(target)
            for name, file in self.files.items():
                write_file(draft_of(target) / name, file.chunks)
            self.finish(target)

    def begin(self, target: Path) -> None:
        """Make a draft in which the files of weights have their sizes."""
        remove_tree(draft := draft_of(target))
        if is_remote(draft):
            (draft / INCOMPLETE).touch()
            return
        for name, file in self.files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            with (draft / name).open("wb") as output:
                output.truncate(file.size)

    def finish(self, target: Path) -> None:
        """Once the draft has the weights: add the small files, and give it its name."""
        with staged(draft_of(target)) as draft:
            self._write_small_files(draft)
        publish(draft_of(target), target)

    def _write_small_files(self, draft: Path) -> None:
        if others := {name: state for name, state in self._extra.items() if not isinstance(state, Tensor)}:
            torch.save(others, draft / "extra_state.pt")  # safetensors holds only tensors
        if self._assets.is_dir():
            shutil.copytree(
                self._assets, draft, ignore=shutil.ignore_patterns("carried.*"), dirs_exist_ok=True
            )
        # An adapter beside a config would pass for a whole model, and the other way round.
        for name in HF_CONFIGS if self._adapter_only else [ADAPTER_CONFIG]:
            (draft / name).unlink(missing_ok=True)
        for name, content in self._json.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        if self._json.keys() & {"config.json", ADAPTER_CONFIG}:
            is_adapter = ADAPTER_CONFIG in self._json
            library = "sentence-transformers" if (draft / "modules.json").exists() else "transformers"
            card = model_card(self.checkpoint, "peft" if is_adapter else library, is_adapter)
            (draft / "README.md").write_text(card, encoding="utf-8")

    def _add_model(self, tensors: Tensors, file_bytes: int) -> None:
        parts = _split(tensors, file_bytes)
        metadata = as_metadata(describe(self.checkpoint.manifest, self.checkpoint.path, with_adapters=False))
        self.files |= {name: TensorFile(part, metadata) for name, part in parts.items()}
        if len(parts) > 1:
            self._json["model.safetensors.index.json"] = {
                "metadata": {"total_size": sum(size_of(tensor) for tensor in tensors.values())},
                "weight_map": {key: name for name, part in parts.items() for key in part},
            }
        if (path := self._assets / "config.json").exists():
            self._json[path.name] = with_dtype(read_json(path), self._dtype)

    def _add_adapter(self, folder: str, tensors: Tensors, config: dict[str, Any]) -> None:
        self._json[folder + ADAPTER_CONFIG] = config
        description = describe(self.checkpoint.manifest, self.checkpoint.path, with_adapters=True)
        if self._quantized:
            description["quantized"] = self._quantized
        metadata = as_metadata(description)
        self.files[folder + ADAPTER_FILE] = TensorFile(tensors, metadata)


def draft_of(target: Path) -> Path:
    """A store cannot rename, so there it is the target itself, marked as incomplete."""
    return target if is_remote(target) else target.with_name(f".writing-{target.name}")


@contextmanager
def removed_on_failure(target: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RunError) as error:
        if not is_remote(target):  # the store may be what failed. The next attempt clears it
            remove_tree(draft_of(target))
        raise RunError(f"Cannot write {target}: {error}") from error


def _split(tensors: Tensors, file_bytes: int) -> dict[str, Tensors]:
    files: list[Tensors] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if files[-1] and size + size_of(tensor) > file_bytes:
            files.append({})
            size = 0
        files[-1][name] = tensor
        size += size_of(tensor)
    if len(files) == 1:
        return {"model.safetensors": tensors}
    return {
        f"model-{number:05d}-of-{len(files):05d}.safetensors": file for number, file in enumerate(files, 1)
    }
