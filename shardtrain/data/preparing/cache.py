"""Prepared data on disk: built once by whichever process comes first, then mapped by all."""

import errno
import hashlib
import json
import os
import secrets
import shutil
import socket
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import psutil
from filelock import FileLock, Timeout

from shardtrain.config.schema.data import DataConfig
from shardtrain.data.preparing.cache_locks import hold
from shardtrain.errors import UserError
from shardtrain.storage import as_path, is_remote, read_range

# Raise it whenever the same input would be prepared or stored differently.
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
ABOUT = "about_"  # begins the name of an array that only describes the samples, and is in no digest
_PRIVATE = 0o700


@dataclass(frozen=True, eq=False)
class ArrayFile:
    """A flat array in a file, which a worker maps for itself. Of a remote one, each slice is a request."""

    path: Path
    dtype: str
    length: int
    header_bytes: int = 0

    def __len__(self) -> int:
        return self.length

    def is_whole(self) -> bool:
        return self.path.stat().st_size == self.header_bytes + self.length * np.dtype(self.dtype).itemsize

    def __getitem__(self, index: int | slice) -> Any:
        if not (self.length and is_remote(self.path)):
            return _mapped(self)[index]
        assert isinstance(index, slice)
        (start, stop, _), width = index.indices(self.length), np.dtype(self.dtype).itemsize
        content = read_range(self.path, self.header_bytes + start * width, self.header_bytes + stop * width)
        if len(content) != (stop - start) * width:
            raise UserError(f"{self.path}: has become shorter since it was opened.")
        return np.frombuffer(content, self.dtype)


@lru_cache(maxsize=256)  # a mapping holds a file descriptor, and a corpus can have thousands of files
def _mapped(file: ArrayFile) -> np.ndarray:
    if not file.length:
        return np.empty(0, file.dtype)
    # As a plain ndarray, which is sliced several times faster than a memmap.
    return np.asarray(np.memmap(file.path, file.dtype, "r", file.header_bytes, (file.length,)))


@dataclass(frozen=True)
class CacheEntry:
    arrays: dict[str, ArrayFile]
    facts: dict[str, Any]
    """What the builder returned."""
    digest: str
    """A hash of the arrays."""


class Writer:
    """Appends to an entry's arrays, so that none of them is ever whole in memory."""

    def __init__(self, folder: Path, open_files: ExitStack) -> None:
        self._folder, self._open_files = folder, open_files
        self._files: dict[str, BinaryIO] = {}
        self._hashes: dict[str, Any] = {}
        self._dtypes: dict[str, np.dtype] = {}

    def append(self, name: str, values: np.ndarray) -> None:
        if name not in self._files:
            self._files[name] = self._open_files.enter_context(self._create(f"{name}.bin"))
            self._hashes[name], self._dtypes[name] = hashlib.sha256(), values.dtype
        content = values.astype(self._dtypes[name], casting="no", copy=False).tobytes()
        self._files[name].write(content)
        self._hashes[name].update(content)

    def finish(self, facts: dict[str, Any], source: str = "") -> None:
        arrays, digest = {}, hashlib.sha256()
        for name, file in sorted(self._files.items()):
            file.flush()
            os.fsync(file.fileno())
            dtype = self._dtypes[name]
            arrays[name] = {"dtype": dtype.str, "length": file.tell() // dtype.itemsize}
            if not name.startswith(ABOUT):
                digest.update(self._hashes[name].digest())
        manifest = {"arrays": arrays, "facts": facts, "digest": digest.hexdigest(), "source": source}
        with self._create(MANIFEST) as file:
            file.write(json.dumps(manifest, indent=2).encode())

    def _create(self, name: str) -> BinaryIO:
        (path := self._folder / name).touch(_mode(self._folder) & 0o666)
        return path.open("wb")


def cached(
    config: DataConfig, kind: str, inputs: Any, build: Callable[[Writer], dict[str, Any]]
) -> CacheEntry:
    """The entry that `build` makes. `inputs`, as JSON, is everything that the result depends on."""
    if entry := find(config, kind, inputs):
        return entry
    folder = _folder(config, kind, inputs)
    with _writing(folder), FileLock(folder.with_suffix(".lock")):
        # Another process may have built it while we waited.
        return _read(folder) or _build(folder, build, _source(inputs))


def unless_taken(
    config: DataConfig, kind: str, inputs: Any, build: Callable[[Writer], dict[str, Any]], begun_too: bool
) -> bool:
    """Like `cached`, but waits for nobody. Returns whether the entry is there.

    Only with `begun_too` does it take one that some process has begun, and whose lock is free.
    """
    folder = _folder(config, kind, inputs)
    lock = folder.with_suffix(".lock")
    with _writing(folder), suppress(FileExistsError, Timeout):
        if not begun_too:
            lock.touch(exist_ok=False)
        with FileLock(lock, blocking=False):
            return bool(_read(folder) or _build(folder, build, _source(inputs), is_first_try=not begun_too))
    return _read(folder) is not None


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    root = folder.parent
    try:
        root.parent.mkdir(_PRIVATE, parents=True, exist_ok=True)
        root.mkdir(_mode(root.parent), exist_ok=True)
        hold(folder)  # if the cache is new, there was no file to lock
        yield
    except OSError as error:
        raise UserError(
            f"data.cache_dir: cannot write to {root}: {error.strerror or error}. "
            "Set data.cache_dir to a writable folder with free space."
        ) from error


def find(config: DataConfig, kind: str, inputs: Any) -> CacheEntry | None:
    """The entry for `inputs`, if there is one. An earlier release may have built it."""
    folder = _folder(config, kind, inputs)
    if config.cache_dir is None or config.caches_in_bucket:
        with suppress(OSError):  # earlier releases left it open to everyone
            default_root().chmod(_PRIVATE)
    hold(folder)
    if entry := _read(folder):
        with suppress(OSError):
            os.utime(folder)  # when it was last used
    return entry


def finished_entries(root: Path) -> set[str]:
    """Their names. A draft has a manifest too, just before it is renamed."""
    manifests = root.glob(f"v{FORMAT_VERSION}/*/{MANIFEST}")
    return {manifest.parent.name for manifest in manifests if not manifest.parent.suffix}


def default_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardtrain"


def local_root(config: DataConfig) -> Path:
    """A bucket holds only the pieces of text. All else is mapped, and stays on the node."""
    return as_path(config.cache_dir) if config.cache_dir and not config.caches_in_bucket else default_root()


def entry_name(kind: str, inputs: Any) -> str:
    return f"{kind}-{hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:32]}"


def _source(inputs: Any) -> str:
    """For a listing. The inputs of most entries start with the signature of their files."""
    match inputs:
        case [[[str(first), *_], *others], *_]:
            return f"{first} and {len(others):,} more" if others else first
    return ""


def _folder(config: DataConfig, kind: str, inputs: Any) -> Path:
    return local_root(config) / f"v{FORMAT_VERSION}" / entry_name(kind, inputs)


def _mode(folder: Path) -> int:
    """What is put into a folder is open to those whom the folder is open to, as far as the umask allows."""
    return folder.stat().st_mode & 0o777


def _build(
    folder: Path, build: Callable[[Writer], dict[str, Any]], source: str, is_first_try: bool = False
) -> CacheEntry:
    """Where locks do not reach other nodes, each builds a draft of its own, and the first to finish wins."""
    on_this_node = f"{folder.name}.unfinished-{zlib.crc32(socket.gethostname().encode()):08x}"
    for remains in () if is_first_try else folder.parent.glob(f"{on_this_node}-*"):
        if not psutil.pid_exists(int(remains.name.split("-")[-2])):
            shutil.rmtree(remains, ignore_errors=True)
    draft = folder.with_name(f"{on_this_node}-{os.getpid()}-{secrets.token_hex(4)}")
    draft.mkdir(_mode(folder.parent) & _mode(folder.parent.parent))
    try:
        with ExitStack() as open_files:
            writer = Writer(draft, open_files)
            writer.finish(build(writer), source)
        return _publish(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _publish(draft: Path, folder: Path) -> CacheEntry:
    while not (entry := _read(folder)):
        try:
            draft.rename(folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            if not _read(folder):  # a damaged entry, and not another node's
                shutil.rmtree(folder)
    return entry


def _read(folder: Path) -> CacheEntry | None:
    """The entry in `folder`, unless it is missing or incomplete."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        arrays = {
            name: ArrayFile(folder / f"{name}.bin", **spec) for name, spec in manifest["arrays"].items()
        }
        if not all(file.is_whole() for file in arrays.values()):
            return None
    except (OSError, ValueError):
        return None
    return CacheEntry(arrays, manifest["facts"], manifest["digest"])
