"""Pieces in a bucket, for nodes that share no disk. Their tokens are then read from there as they are needed.

A store has no locks. A claim is a small object, and two processes that both believe in theirs write the same.
"""

import hashlib
import json
import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardtrain.config.schema.data import DataConfig
from shardtrain.data.preparing.cache import (
    FORMAT_VERSION,
    MANIFEST,
    ArrayFile,
    CacheEntry,
    Writer,
    cached,
    entry_name,
)
from shardtrain.data.preparing.cache_locks import PIECE
from shardtrain.storage import as_path, concurrently, is_remote, staged

Build = Callable[[Writer], dict[str, Any]]


class BucketCache:
    def __init__(self, config: DataConfig, kind: str) -> None:
        self._config, self._kind = config, kind
        self._root: Any = as_path(config.cache_dir or "") / f"v{FORMAT_VERSION}"

    def find_all(self, inputs: Sequence[Any]) -> list[CacheEntry | None]:
        files = {(file.parent.name, file.name): file for file in self._root.files()}
        names = [entry_name(self._kind, each) for each in inputs]
        stored = [files[name, MANIFEST] for name in names if (name, MANIFEST) in files]

        def read(_: Writer | None = None) -> dict[str, Any]:
            manifests = concurrently(lambda file: json.loads(file.read_bytes()), stored)
            return dict(zip((file.parent.name for file in stored), manifests, strict=True))

        # A whole corpus's are read once for a node.
        versions = [[str(file), file.stat().etag] for file in stored]
        manifests = (
            cached(self._config, "manifests", [versions], read).facts if len(stored) == len(names) else read()
        )

        def entry(name: str) -> CacheEntry | None:
            if (manifest := manifests.get(name)) is None:
                return None
            specs = manifest["arrays"].items()
            arrays = {
                key: ArrayFile(files[name, f"{key}.bin"], **spec)
                for key, spec in specs
                if (name, f"{key}.bin") in files
            }
            if len(arrays) == len(specs) and all(array.is_whole() for array in arrays.values()):
                return CacheEntry(arrays, manifest["facts"], manifest["digest"])
            files[name, MANIFEST].unlink()  # a damaged entry, to be built again
            return None

        return list(map(entry, names))

    def unless_taken(self, inputs: Any, build: Build, begun_too: bool) -> bool:
        folder = self._root / entry_name(self._kind, inputs)
        if (folder / MANIFEST).is_file():
            return True
        claim, token = folder / ("taken-over" if begun_too else "begun"), secrets.token_bytes(16)
        if claim.is_file():
            return False
        claim.write_bytes(token)
        if claim.read_bytes() != token:
            return False
        self.finish(inputs, build)
        return True

    def finish(self, inputs: Any, build: Build) -> None:
        folder = self._root / entry_name(self._kind, inputs)
        if not (folder / MANIFEST).is_file():
            with staged(folder, last=MANIFEST) as draft, ExitStack() as open_files:
                writer = Writer(draft, open_files)
                writer.finish(build(writer))


def with_local(config: DataConfig, entries: list[CacheEntry], name: str) -> list[CacheEntry]:
    """With copies on this node of a small array of each, which is read at random."""

    def local(entry: CacheEntry) -> CacheEntry:
        if (array := entry.arrays.get(name)) is None or not is_remote(array.path) or not len(array):
            return entry

        def copy(writer: Writer) -> dict[str, Any]:
            writer.append(name, array[:])
            return {}

        copied = cached(config, f"copy{PIECE}", [str(array.path), entry.digest], copy)
        return replace(entry, arrays=entry.arrays | copied.arrays)

    return concurrently(local, entries) if config.caches_in_bucket else entries


def by_content(identity: Any) -> Any:
    """A tokenizer's, with hashes in place of its files' paths and times, which differ from node to node."""
    match identity:
        case [str(path), int(), int(), int()]:
            return [Path(path).name, hashlib.sha256(Path(path).read_bytes()).hexdigest()]
        case list():
            return list(map(by_content, identity))
    return identity
