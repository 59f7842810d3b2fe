"""The files that a LoRA run's frozen weights came from, which its checkpoints refer to and do not copy."""

import copy
import hashlib
import os
import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from shardtrain.distributed.world import Group
from shardtrain.errors import UserError, first_line
from shardtrain.extras import require
from shardtrain.hf.conversion import locate
from shardtrain.hf.files import weight_files
from shardtrain.weights.lazy import Stored, open_tensors

BLOCK_BYTES = 2**26  # part of the stored format: it decides the hash


@dataclass(frozen=True)
class FrozenBase:
    source: str  # a hub id or a folder
    folder: str  # where the files were; for a hub id, the snapshot in its cache
    sha256: str
    borrowed: dict[str, str] = field(default_factory=dict)  # parameters left out, and their names in the base


def files_of(source: str) -> list[Path]:
    """Nothing, if it has no weights."""
    try:
        return weight_files(source)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Cannot find the weights of {source}: {first_line(error)}") from error


def tensors_in(files: Iterable[Path]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for path in files:
        try:
            tensors |= open_tensors(path)
        except (OSError, ValueError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
            raise UserError(f"Cannot read {path}: {first_line(error)}") from error
    return tensors


def hash_files(files: Sequence[Path], ranks: Group | None = None) -> str:
    """The SHA-256 of the blocks' SHA-256s, so that any number of ranks can share the reading."""
    index, size = (ranks.index, ranks.size) if ranks else (0, 1)
    blocks = [(path, start) for path in files for start in range(0, path.stat().st_size, BLOCK_BYTES)]
    mine = {number: _hash_block(*blocks[number]) for number in range(index, len(blocks), size)}
    digests = sorted(pair for share in (ranks.gather(mine) if ranks else [mine]) for pair in share.items())
    return hashlib.sha256(b"".join(digest for _, digest in digests)).hexdigest()


def without_adapters(config: Any, kind: Any) -> Any:
    """A weightless model of this class, whose names and conversions are those of its files."""
    with torch.device("meta"):
        return kind._from_config(copy.deepcopy(config))


def open_borrowed(base: FrozenBase, assets: Path) -> dict[str, Stored]:
    """By the names of a checkpoint's parameters. `assets` has the config of a transformers model."""
    tensors = tensors_in(files_of(base.folder))
    if (assets / "config.json").exists():
        transformers = require("transformers", "hf")
        config = transformers.AutoConfig.from_pretrained(assets)
        tensors = locate(without_adapters(config, getattr(transformers, config.architectures[0])), tensors)
    return {name: tensors[key] for name, key in base.borrowed.items()}


def _hash_block(path: Path, start: int) -> bytes:
    digest, piece = hashlib.sha256(), 2**22
    with path.open("rb", buffering=0) as file:
        for offset in range(start, start + BLOCK_BYTES, piece):
            digest.update(os.pread(file.fileno(), piece, offset))
    return digest.digest()
