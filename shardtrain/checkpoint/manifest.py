"""What a checkpoint says about its run, and about its other files."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardtrain.checkpoint.checksums import Damaged
from shardtrain.checkpoint.format import MANIFEST, VERSION, StoredBase, StoredFile, StoredManifest
from shardtrain.checkpoint.upgrades import upgrade_manifest
from shardtrain.errors import UserError
from shardtrain.weights.blueprint import AdapterRecord as AdapterRecord
from shardtrain.weights.frozen_base import FrozenBase


@dataclass(frozen=True)
class ModelRecord:
    shapes: dict[str, list[int]]  # of the parameters
    aliases: dict[str, str]  # other names of tied parameters
    adapters: dict[str, AdapterRecord]
    base: FrozenBase | None = None

    @property
    def borrowed(self) -> dict[str, str]:
        """The parameters that are not stored."""
        return self.base.borrowed if self.base else {}

    @property
    def stored_as(self) -> dict[str, str]:
        """For every name of a parameter, the one that a checkpoint goes by."""
        return {name: name for name in self.shapes} | self.aliases


@dataclass
class Progress:
    step: int = 0
    data_position: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Manifest:
    identity: dict[str, Any]  # what must stay the same for a resumed run to be the same run
    model: ModelRecord
    trained: list[str]  # the parameters that are not frozen
    world_size: int
    progress: Progress = field(default_factory=Progress)
    values: dict[str, Any] = field(default_factory=dict)  # components' state that is the same on every rank
    unsaved: str | None = None  # why there is no optimizer state, if there is none
    files: dict[str, StoredFile] = field(default_factory=dict)
    version: int = VERSION  # of the format that it was found in

    @property
    def digest(self) -> str:
        """Stands for the whole checkpoint, since it covers the other files' checksums."""
        return _digest(self.stored())

    def write(self, folder: Path) -> None:
        document = {"format": VERSION, "sha256": self.digest, "content": self.stored()}
        (folder / MANIFEST).write_text(json.dumps(document, indent=1), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        try:
            document = json.loads(path.read_bytes())
            if (version := document["format"]) > VERSION:
                raise UserError(f"{path} says format {version}; this shardtrain reads {VERSION}. Upgrade it.")
            if document["sha256"] != _digest(document["content"]):
                raise Damaged.at(path, "does not match its checksum")
            return cls._from_stored(upgrade_manifest(document["content"], version), version)
        except FileNotFoundError:
            raise Damaged.at(path, "is missing") from None
        except (ValueError, KeyError, TypeError, RecursionError):
            raise Damaged.at(path, "cannot be read") from None

    def stored(self) -> StoredManifest:
        return {
            "progress": {"step": self.progress.step, "data_position": self.progress.data_position},
            "values": self.values,
            "identity": self.identity,
            "model": {
                "shapes": self.model.shapes,
                "aliases": self.model.aliases,
                "adapters": {
                    layer: {
                        "scale": adapter.scale,
                        "transposed": adapter.transposed,
                        "weight": adapter.weight,
                    }
                    for layer, adapter in self.model.adapters.items()
                },
                "base": stored_base(self.model.base),
            },
            "trained": self.trained,
            "world_size": self.world_size,
            "unsaved": self.unsaved,
            "files": self.files,
        }

    @classmethod
    def _from_stored(cls, stored: StoredManifest, version: int) -> "Manifest":
        model, progress = stored["model"], stored["progress"]
        adapters = {
            layer: AdapterRecord(
                adapter["scale"], adapter["transposed"], adapter.get("weight", f"{layer}.base_layer.weight")
            )
            for layer, adapter in model["adapters"].items()
        }
        return cls(
            identity=stored["identity"],
            model=ModelRecord(model["shapes"], model["aliases"], adapters, read_base(model["base"])),
            trained=stored["trained"],
            world_size=stored["world_size"],
            progress=Progress(progress["step"], progress["data_position"]),
            values=stored["values"],
            unsaved=stored["unsaved"],
            files=stored["files"],
            version=version,
        )


def stored_base(base: FrozenBase | None) -> StoredBase | None:
    if base is None:
        return None
    return {"source": base.source, "folder": base.folder, "sha256": base.sha256, "borrowed": base.borrowed}


def read_base(stored: StoredBase | None) -> FrozenBase | None:
    if stored is None:
        return None
    return FrozenBase(stored["source"], stored["folder"], stored["sha256"], stored["borrowed"])


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
