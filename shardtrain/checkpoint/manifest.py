"""The JSON half of checkpoint format 1. Every later release must go on reading it."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from shardtrain.errors import UserError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
ASSETS = "assets"  # a Hugging Face config and tokenizer, so that an export needs no hub


class Damaged(UserError):
    @classmethod
    def at(cls, path: Path, problem: str) -> "Damaged":
        return cls(f"A checkpoint is damaged: {path} {problem}.")


class FileRecord(BaseModel):
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "FileRecord":
        with path.open("rb") as file:
            return cls(size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())

    def verify(self, path: Path) -> None:
        if not path.is_file():
            raise Damaged.at(path, "is missing")
        if (size := path.stat().st_size) != self.size:
            raise Damaged.at(path, f"has {size} bytes instead of {self.size}")
        if FileRecord.of(path) != self:
            raise Damaged.at(path, "does not match its checksum")


class AdapterRecord(BaseModel):
    scale: float
    transposed: bool


class ModelRecord(BaseModel):
    shapes: dict[str, list[int]]  # of the parameters
    aliases: dict[str, str]  # other names of tied parameters
    adapters: dict[str, AdapterRecord]


class Progress(BaseModel):
    step: int = 0
    data_position: dict[str, Any] = {}
    loss_scale: dict[str, Any] = {}


class Manifest(BaseModel):
    progress: Progress
    identity: dict[str, Any]  # what must stay the same for a resumed run to be the same run
    model: ModelRecord
    world_size: int
    teams: int  # DeMo's replicas, each with its own optimizer state; otherwise 1
    unsaved: str | None = None  # why there is no optimizer state, if there is none
    files: dict[str, FileRecord] = {}

    def write(self, folder: Path) -> None:
        content = self.model_dump(mode="json")
        document = {"format": FORMAT_VERSION, "sha256": _digest(content), "content": content}
        (folder / MANIFEST).write_text(json.dumps(document, indent=1), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        try:
            document = json.loads(path.read_bytes())
            if (version := document["format"]) > FORMAT_VERSION:
                raise UserError(
                    f"{path} says format {version}; this shardtrain reads {FORMAT_VERSION}. Upgrade it."
                )
            if version != FORMAT_VERSION or document["sha256"] != _digest(document["content"]):
                raise Damaged.at(path, "does not match its checksum")
            manifest = cls.model_validate(document["content"])
        except FileNotFoundError:
            raise Damaged.at(path, "is missing") from None
        except (ValueError, KeyError, TypeError, ValidationError, RecursionError):
            raise Damaged.at(path, "cannot be read") from None
        if not all((folder / name).resolve().is_relative_to(folder.resolve()) for name in manifest.files):
            raise Damaged.at(path, "lists a file outside the checkpoint")
        return manifest


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
