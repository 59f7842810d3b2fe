"""The files of a Hugging Face model, from a folder or the hub."""

import json
from pathlib import Path
from typing import Any

from shardtrain.errors import UserError, first_line
from shardtrain.hf.internals import cached_file, private_module
from shardtrain.hub import hub_turn, split_revision
from shardtrain.storage import as_path, is_url


def fetch(source: str, name: str) -> Path | None:
    """A file of a folder or a hub id, or None if it has none. A folder's are found without transformers."""
    if is_url(source) or Path(source).is_dir():
        return file if (file := as_path(source) / name).is_file() else None
    hub = private_module("transformers.utils.hub")
    repository, asked = split_revision(source)
    # As the config and the tokenizer do. Otherwise their commit and this file's could differ.
    with hub_turn(source, "revision") as is_known:
        revision = hub.resolve_revision(repository, asked, local_files_only=is_known)
    with hub_turn(source, name) as local_files_only:
        path = cached_file(repository, name, revision, local_files_only)
    return None if path is None else Path(path)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def commit_of(source: str) -> str | None:
    """The commit that a hub id stands for. None for a folder."""
    config = None if is_url(source) or Path(source).is_dir() else fetch(source, "config.json")
    return config.parent.name if config else None  # the cache has a folder for each commit


def weight_files(source: str) -> list[Path]:
    """Nothing, if it has no weights."""
    try:
        for name in ("model.safetensors", "pytorch_model.bin"):
            if single := fetch(source, name):
                return [single]
            if index := fetch(source, f"{name}.index.json"):
                parts = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                paths = {part: fetch(source, part) for part in parts}
                if absent := [part for part, path in paths.items() if path is None]:
                    raise FileNotFoundError(f"{index.name} lists {absent[0]}, which is not there.")
                return [path for path in paths.values() if path]
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Cannot find the weights of {source}: {first_line(error)}") from error
    return []
