"""Finding damage. A file has a checksum for each block, so that any number of ranks can share the reading."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from shardtrain.checkpoint.format import StoredFile
from shardtrain.errors import UserError
from shardtrain.storage import is_remote

BLOCKS = 2**14  # in a large checkpoint: many for each rank, yet a megabyte of checksums
SMALLEST_BLOCK = 2**18
_READ_BYTES = 2**22


class Damaged(UserError):
    @classmethod
    def at(cls, path: Path, problem: str) -> "Damaged":
        return cls(f"A checkpoint is damaged: {path} {problem}.")


def block_size_for(size: int, files: int) -> int:
    """For a file of this size, in a checkpoint of so many like it."""
    return max(SMALLEST_BLOCK, -(-size // max(1, BLOCKS // files)))


def checksums(chunks: Iterable[memoryview], block_size: int) -> StoredFile:
    blocks, size = [hashlib.sha256()], 0
    for chunk in chunks:
        while chunk:
            if size == len(blocks) * block_size:
                blocks.append(hashlib.sha256())
            taken = min(len(chunk), len(blocks) * block_size - size)
            blocks[-1].update(chunk[:taken])
            chunk, size = chunk[taken:], size + taken
    return {"size": size, "block_size": block_size, "sha256": [block.hexdigest() for block in blocks]}


def checksums_of_file(path: Path) -> StoredFile:
    return checksums(_read(path, 0, path.stat().st_size), SMALLEST_BLOCK)


def share_of_blocks(files: Mapping[str, StoredFile], rank: int, ranks: int) -> dict[str, range]:
    """One run of the files' bytes for each rank. On the layout that wrote them, it is about its own file."""
    total, before, share = sum(file["size"] for file in files.values()), 0, {}
    for name, file in files.items():
        starts = range(0, max(1, file["size"]), file["block_size"])
        middles = (before + (start + min(start + file["block_size"], file["size"])) // 2 for start in starts)
        if mine := [block for block, middle in enumerate(middles) if middle * ranks // (total + 1) == rank]:
            share[name] = range(mine[0], mine[-1] + 1)
        before += file["size"]
    return share


def verify_blocks(path: Path, file: StoredFile, blocks: range) -> None:
    if not path.is_file():
        raise Damaged.at(path, "is missing")
    path = path.with_status() if is_remote(path) else path
    if (size := path.stat().st_size) != file["size"]:
        raise Damaged.at(path, f"has {size} bytes instead of {file['size']}")
    block_size = file["block_size"]
    found = checksums(_read(path, blocks.start * block_size, blocks.stop * block_size), block_size)
    if found["sha256"] != file["sha256"][blocks.start : blocks.stop]:
        raise Damaged.at(path, "does not match its checksum")


def _read(path: Path, start: int, stop: int) -> Iterator[memoryview]:
    buffer = memoryview(bytearray(min(_READ_BYTES, stop - start)))
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while count := file.readinto(buffer[: stop - start]):
            start += count
            yield buffer[:count]
