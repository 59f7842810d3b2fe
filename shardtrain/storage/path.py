"""A URL with the methods of `pathlib.Path` that shardtrain uses."""

import io
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial, total_ordering
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

from shardtrain.errors import RunError
from shardtrain.storage.store import Chunks, Store, concurrently, store_at
from shardtrain.storage.urls import credentials_for, is_url, split_url

# A store cannot rename. A folder with this file counts as absent, so that it comes and goes at once.
INCOMPLETE = ".incomplete"
_BUFFER_BYTES = 2**20
_guards: dict["RemotePath", Callable[[], None]] = {}

# It goes wherever a `Path` does. It is none, so that `open` or `os` cannot mistake it for a local file.
_LikePath = Path if TYPE_CHECKING else object


def as_path(place: str | os.PathLike[str]) -> Path:
    """A `RemotePath` for a URL, whose text then has no credentials."""
    if isinstance(place, RemotePath):
        return place
    if not is_url(text := os.fspath(place)):
        return Path(text)
    if text.lower().startswith("file:"):
        return Path("/", text[len("file:") :].lstrip("/"))
    return RemotePath(*split_url(text))


def is_remote(path: object) -> TypeGuard["RemotePath"]:
    return isinstance(path, RemotePath)


class Status(NamedTuple):
    st_size: int
    etag: str  # changes with the content
    st_mtime: float  # 0 if it is not known


@total_ordering
class RemotePath(_LikePath):  # type: ignore[misc, valid-type]
    """One that comes from a listing keeps its status, as `os.DirEntry` does."""

    def __init__(self, scheme: str, host: str, path: str, status: Status | None = None) -> None:
        self.scheme, self._host, self._status = scheme, host, status
        self._path = PurePosixPath(posixpath.normpath("/" + path.lstrip("/")))

    def __str__(self) -> str:
        return f"{self.scheme}://{self._host}{self._path}".removesuffix("/")

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __hash__(self) -> int:
        return hash(str(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and str(self) == str(other)

    def __lt__(self, other: Path) -> bool:
        return self.parts < other.parts  # as a folder's files sort

    def __truediv__(self, name: Any) -> "RemotePath":
        return self._at(self._path / name)

    @property
    def parts(self) -> tuple[str, ...]:
        return f"{self.scheme}://{self._host}", *self._path.parts[1:]

    @property
    def name(self) -> str:
        return self._path.name or self._host

    @property
    def stem(self) -> str:
        return self._path.stem

    @property
    def suffix(self) -> str:
        return self._path.suffix

    @property
    def parent(self) -> "RemotePath":
        return self._at(self._path.parent)

    @property
    def parents(self) -> list["RemotePath"]:
        return [*map(self._at, self._path.parents)]

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "RemotePath":
        return self._at(self._path.with_suffix(suffix))

    def is_relative_to(self, other: Path) -> bool:
        return self.parts[: len(other.parts)] == other.parts

    def relative_to(self, other: Path) -> Path:
        if not self.is_relative_to(other):
            raise ValueError(f"{self} is not in {other}")
        return Path(*self.parts[len(other.parts) :])

    def absolute(self) -> "RemotePath":
        return self

    resolve = expanduser = absolute

    def is_absolute(self) -> bool:
        return True

    def is_symlink(self) -> bool:
        return False

    def stat(self) -> Status:
        if self._status:
            return self._status
        info = self._ask(lambda fs, key: fs.info(key))
        if info["type"] == "directory":
            raise IsADirectoryError(21, "Is a directory", str(self))
        return _status_in(info)

    def with_status(self) -> "RemotePath":
        """The same, for a file that is not to change: asking for its size takes no more requests."""
        return self._at(self._path, self.stat())

    def is_file(self) -> bool:
        with suppress(FileNotFoundError, IsADirectoryError):
            return bool(self.stat())
        return False

    def is_dir(self) -> bool:
        return not self._status and bool(self.files())

    def exists(self) -> bool:
        try:
            return bool(self.stat())
        except FileNotFoundError:
            return False
        except IsADirectoryError:
            return self.is_dir()

    def files(self, incomplete_too: bool = False, long: bool = False) -> list["RemotePath"]:
        """At any depth, in order. A `long` listing has no limit of time."""
        store, key = self._locate()
        prefix, found = key.rstrip("/") + "/", {}
        with suppress(FileNotFoundError):
            found = store.ask(str(self), partial(store.fs.find, key, detail=True), long=long)
        files = sorted(
            self._at(self._path / name.removeprefix(prefix), _status_in(info))
            for name, info in found.items()
            if name.startswith(prefix) and info["type"] == "file" and not name.endswith("/")
        )
        hidden = [] if incomplete_too else [file.parent for file in files if file.name == INCOMPLETE]
        return [file for file in files if not any(map(file.is_relative_to, hidden))]

    def glob(self, pattern: str, long: bool = False) -> Iterator["RemotePath"]:
        files, depth = self.files(long=long), len(self.parts)
        from fsspec.utils import glob_translate

        folders = {
            self._path.joinpath(*f.parts[depth:end]) for f in files for end in range(depth + 1, len(f.parts))
        }
        matches = re.compile(glob_translate(pattern)).match
        return (p for p in sorted([*files, *map(self._at, folders)]) if matches("/".join(p.parts[depth:])))

    def iterdir(self) -> Iterator["RemotePath"]:
        return self.glob("*")

    def open(self, mode: str = "rb", buffering: int = -1) -> Any:
        assert mode == "rb", "write_file writes, since a failed upload has to start again"
        file = _Reader(self.with_status())
        return io.BufferedReader(file, _BUFFER_BYTES) if buffering else file

    def read_range(self, start: int, stop: int) -> bytes:
        if start >= (stop := min(stop, self.stat().st_size)):
            return b""
        content = self._ask(lambda fs, key: fs.cat_file(key, start=start, end=stop))
        if len(content) != stop - start:
            raise RunError(
                f"{self} has changed while it was read, or its server cannot send a part of a file."
            )
        return content

    def read_bytes(self) -> bytes:
        if self._status:
            return self.read_range(0, self._status.st_size)
        return self._ask(lambda fs, key: fs.cat_file(key))

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def upload(self, chunks: Chunks) -> None:
        store, key = self._locate()
        store.upload(str(self), key, chunks, self._check_guard)

    def write_bytes(self, content: bytes) -> None:
        self.upload(lambda: [content])

    def write_text(self, text: str, encoding: str = "utf-8", errors: str = "strict") -> None:
        self.write_bytes(text.encode(encoding, errors))

    def touch(self) -> None:
        self.write_bytes(b"")

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A folder is there once a file is in it."""

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError):  # an attempt whose answer was lost may have removed it
            self._ask(lambda fs, key: fs.rm_file(key), check=self._check_guard)

    def copy_to(self, target: "RemotePath") -> None:
        """A file, within its store."""
        store, key = target._locate()
        store.ask(str(target), partial(store.make_parent, key))
        self._ask(lambda fs, own: fs.cp_file(own, key), check=target._check_guard, long=True)

    def rename(self, target: "RemotePath") -> "RemotePath":
        """The store copies it. If that is cut short, one of the two is whole."""
        if self.is_file():
            self.copy_to(target)
            self.unlink()
            return target
        (target / INCOMPLETE).touch()
        concurrently(lambda file: file.copy_to(target / file.relative_to(self)), self.files())
        (target / INCOMPLETE).unlink()
        self.remove_tree()
        return target

    replace = rename

    def remove_tree(self) -> None:
        if files := self.files(incomplete_too=True):
            (marker := self / INCOMPLETE).touch()
            concurrently(RemotePath.unlink, (file for file in files if file != marker))
            marker.unlink()

    def remove_incomplete(self, within: str = "") -> None:
        """The folders that a killed process was writing or removing, if their paths here start so."""
        for file in self.files(incomplete_too=True):
            if file.name == INCOMPLETE and re.match(within, file.relative_to(self).as_posix()):
                file.parent.remove_tree()

    @contextmanager
    def guarded(self, check: Callable[[], None]) -> Iterator[None]:
        """`check` runs before each change that this process makes in the folder, and may raise."""
        _guards[self] = check
        try:
            yield
        finally:
            del _guards[self]

    def _check_guard(self) -> None:
        for folder, check in list(_guards.items()):
            if self.is_relative_to(folder):
                check()

    def _at(self, path: PurePosixPath, status: Status | None = None) -> "RemotePath":
        return RemotePath(self.scheme, self._host, str(path), status)

    def _locate(self) -> tuple[Store, str]:
        path = str(self._path)[1:]
        login, query = credentials_for(self.parts[0], path)
        store = store_at(self.scheme, self._host, login)
        return store, store.key(path) + query

    def _ask(self, request: Callable[[Any, str], Any], **options: Any) -> Any:
        store, key = self._locate()
        return store.ask(str(self), partial(request, store.fs, key), **options)


def _status_in(info: dict[str, Any]) -> Status:
    if info["size"] is None:
        raise RunError("A server does not say how large its file is. Download it, or put it in a bucket.")
    names = ("ETag", "etag", "mtime", "Last-Modified", "modify", "created")
    etag = next((str(info[name]).strip('"') for name in names if info.get(name)), "")
    time = info.get("LastModified") or info.get("last_modified") or info.get("mtime")
    return Status(int(info["size"]), etag, time.timestamp() if isinstance(time, datetime) else 0.0)


class _Reader(io.RawIOBase):
    def __init__(self, path: RemotePath) -> None:
        self._path, self._size, self._position = path, path.stat().st_size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self._path.read_range(self._position, self._position + len(buffer))
        memoryview(buffer)[: len(content)] = content
        self._position += len(content)
        return len(content)

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._position)) or b""
