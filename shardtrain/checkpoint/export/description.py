"""What exported weights say about their model, in the metadata of their safetensors files."""

import json
from pathlib import Path
from typing import Any

from shardtrain.checkpoint.format import ASSETS, DESCRIPTION, DESCRIPTION_VERSION, StoredDescription
from shardtrain.checkpoint.manifest import Manifest
from shardtrain.errors import UserError
from shardtrain.hf.files import read_json
from shardtrain.weights.safetensors_file import read_header

_SETTINGS = (
    "model.name",
    "model.args",
    "data.format",
    "data.chat_template",
    "data.add_bos",
    "data.source_prefix",
)
HF_CONFIGS = ("config.json", "generation_config.json")


def describe(manifest: Manifest, checkpoint: Path, with_adapters: bool) -> StoredDescription:
    """An adapter's folder has no config, or transformers would take it for a whole model. So it goes here."""
    settings = {key: manifest.identity.get(key) for key in _SETTINGS}
    if not settings["model.name"]:  # a factory's may be private, and a config has its own file
        del settings["model.args"]
    description: StoredDescription = {
        "format": DESCRIPTION_VERSION,
        "step": manifest.progress.step,
        "settings": settings,
    }
    if with_adapters:
        stored = manifest.stored()["model"]
        description["adapters"], description["base"] = stored["adapters"], stored["base"]
        description["configs"] = read_configs(checkpoint / ASSETS)
    return description


def as_metadata(description: StoredDescription) -> dict[str, str]:
    return {DESCRIPTION: json.dumps(description, sort_keys=True)}


def read_description(path: Path) -> StoredDescription | None:
    """None for a file of another program, or of a release that wrote none."""
    metadata = read_header(path)[0].get("__metadata__") if path.suffix == ".safetensors" else None
    if not metadata or DESCRIPTION not in metadata:
        return None
    description = json.loads(metadata[DESCRIPTION])
    if (version := description["format"]) > DESCRIPTION_VERSION:
        raise UserError(
            f"{path} says format {version}; this shardtrain reads {DESCRIPTION_VERSION}. Upgrade."
        )
    return description


def read_configs(folder: Path) -> dict[str, Any]:
    return {name: read_json(folder / name) for name in HF_CONFIGS if (folder / name).is_file()}
