"""Finding the frozen weights that a LoRA checkpoint or an adapter refers to."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from shardtrain.checkpoint.format import MANIFEST
from shardtrain.distributed.world import Group
from shardtrain.errors import UserError
from shardtrain.hf.conversion import locate, model_named_in
from shardtrain.hf.files import weight_files
from shardtrain.storage import as_path, is_remote
from shardtrain.terminal import log
from shardtrain.weights.files import tensors_in
from shardtrain.weights.frozen_base import FrozenBase, hash_files
from shardtrain.weights.lazy import LazyTensor


def describe_base(source: str, ranks: Group | None = None) -> FrozenBase:
    """`source` is a hub id, a folder of weights, or a checkpoint, whose manifest stands for all of it."""
    manifest = as_path(source) / MANIFEST
    if not (files := weight_files(source) or ([manifest] if manifest.is_file() else [])):
        raise UserError(f"{source} has no weights.")
    return FrozenBase(source, str(files[0].parent.absolute()), hash_files(files, ranks))


def open_borrowed(base: FrozenBase, assets: Path) -> dict[str, LazyTensor]:
    """By the names that a checkpoint has for them. `assets` has the config of a transformers model."""
    tensors = tensors_in(weight_files(base.folder))
    if (assets / "config.json").exists():
        tensors |= locate(model_named_in(assets), tensors)[0]
    return {name: tensors[key] for name, key in base.borrowed.items()}


def find_base(base: FrozenBase, places: Iterable[str | None], ranks: Group | None) -> FrozenBase | None:
    """The first of these folders and hub ids that has the very same files, or where its run has put them."""
    named = list(dict.fromkeys(filter(None, places)))
    for place in (*named, *(aside for each in named for aside in _set_aside(as_path(each)))):
        with suppress(UserError):
            if (found := describe_base(place, ranks)).sha256 != base.sha256:
                continue
            if place not in named:
                log.warning(
                    f"The frozen weights that were in {base.source} are now in {place}, and are read from "
                    f"there. An adapter that names {base.source} needs {place} as its base in peft too: "
                    "put that in base_model_name_or_path, in its adapter_config.json."
                )
            return replace(found, borrowed=base.borrowed)
    return None


def _set_aside(folder: Path) -> list[str]:
    """A run that goes on, or starts again, moves its `final/`, `best/` and checkpoints to `earlier-N/`."""
    runs = folder.parents[:2] if folder.is_absolute() else ()
    runs = [
        run for run in runs if (run / "earlier-1").is_dir() or not is_remote(run)
    ]  # spares a bucket's listing
    moved = (earlier / folder.relative_to(run) for run in runs for earlier in sorted(run.glob("earlier-*")))
    return [str(path) for path in moved if path.is_dir()]


def require_base(base: FrozenBase, of: Path, moved_to: str | None, ranks: Group | None = None) -> FrozenBase:
    # The snapshot goes before the hub id, which may have been updated, but is no source to pass on.
    if (found := find_base(base, [moved_to, base.folder, base.source], ranks)) is None:
        tried = f", and {moved_to} does not have them" if moved_to not in (None, base.source) else ""
        raise UserError(
            f"{of} was trained on the frozen weights of {base.source}, which are gone or have changed"
            f"{tried}. Put them back, or say where they are: with model.hf in a recipe, or else with --base."
        )
    return replace(found, source=base.source) if found.source == base.folder else found
