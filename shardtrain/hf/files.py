"""The weight files of a Hugging Face model, from a folder or the hub."""

import json
import pickle
from contextlib import nullcontext
from pathlib import Path

from safetensors import SafetensorError

from shardtrain.errors import UserError, first_line
from shardtrain.extras import require
from shardtrain.hub import hub_turn
from shardtrain.weights.lazy import Stored, open_tensors


def fetch(source: str, name: str, local_files_only: bool) -> Path | None:
    """A file of a folder or a hub id, or None if it has none."""
    if Path(source).is_dir():
        return file if (file := Path(source, name)).is_file() else None
    hub = require("transformers.utils.hub", "hf")
    # As the config and the tokenizer do. Otherwise their commit and this file's could differ.
    with hub_turn(source, "revision") as is_known:
        revision = hub.resolve_revision(source, local_files_only=is_known)
    path = hub.cached_file(
        source,
        name,
        revision=revision,
        local_files_only=local_files_only,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=not local_files_only,
    )
    return None if path is None else Path(path)


def open_weights(source: str) -> dict[str, Stored]:
    """Every stored tensor by its key; nothing if there are no weight files."""
    try:
        return {key: tensor for path in weight_files(source) for key, tensor in open_tensors(path).items()}
    except (OSError, ValueError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        reason = first_line(error)
        raise UserError(f"model.hf: cannot load the weights of {source}: {reason}") from error


def weight_files(source: str) -> list[Path]:
    """A folder's are found without transformers."""
    with nullcontext(True) if Path(source).is_dir() else hub_turn(source, "weights") as local_files_only:
        return _weight_files(source, local_files_only)


def _weight_files(source: str, local_files_only: bool) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if single := fetch(source, name, local_files_only):
            return [single]
        if index := fetch(source, f"{name}.index.json", local_files_only):
            parts = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            paths = {part: fetch(source, part, local_files_only) for part in parts}
            if absent := [part for part, path in paths.items() if path is None]:
                raise FileNotFoundError(f"{index.name} lists {absent[0]}, which is not there.")
            return [path for path in paths.values() if path]
    return []
