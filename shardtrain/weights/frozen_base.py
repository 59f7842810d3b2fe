"""The files that a LoRA run's frozen weights came from, which its checkpoints refer to and do not copy."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shardtrain.distributed.world import Group

BLOCK_BYTES = 2**26  # part of the stored format: it decides the hash


@dataclass(frozen=True)
class FrozenBase:
    source: str  # a hub id or a folder
    folder: str  # where the files were; for a hub id, the snapshot in its cache
    sha256: str
    borrowed: dict[str, str] = field(default_factory=dict)  # parameters left out, and their names in the base


def hash_files(files: Sequence[Path], ranks: Group | None = None) -> str:
    """The SHA-256 of the blocks' SHA-256s, so that any number of ranks can share the reading."""
    index, size = (ranks.index, ranks.size) if ranks else (0, 1)
    blocks = [(path, start) for path in files for start in range(0, path.stat().st_size, BLOCK_BYTES)]
    mine = {number: _hash_block(*blocks[number]) for number in range(index, len(blocks), size)}
    digests = sorted(pair for share in (ranks.gather(mine) if ranks else [mine]) for pair in share.items())
    return hashlib.sha256(b"".join(digest for _, digest in digests)).hexdigest()


def _hash_block(path: Path, start: int) -> bytes:
    digest, piece = hashlib.sha256(), 2**22
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        for _ in range(BLOCK_BYTES // piece):
            digest.update(file.read(piece))
    return digest.digest()
