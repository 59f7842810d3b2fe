"""What `os` and `shutil` do for a local path, for a local or a remote one."""

import atexit
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path
from typing import Any

from shardtrain.storage.path import RemotePath, is_remote
from shardtrain.storage.store import Chunks, concurrently

_CHUNK_BYTES = 2**23


def read_range(path: Path, start: int, stop: int) -> bytes:
    """Fewer bytes only where the file ends."""
    if is_remote(path):
        return path.read_range(start, stop)
    with path.open("rb") as file:
        file.seek(start)
        return file.read(max(0, stop - start))


@contextmanager
def path_or_file(path: Path) -> Iterator[Any]:
    """For a library that takes either, and is quickest with a local path."""
    if is_remote(path):
        with path.open("rb") as file:
            yield file
    else:
        yield path


def write_file(path: Path, chunks: Chunks) -> None:
    if is_remote(path):
        path.upload(chunks)
    else:
        with path.open("wb") as file:
            file.writelines(chunks())


def copy_file(source: Path, target: Path) -> None:
    def chunks() -> Iterator[bytes]:
        with source.open("rb", buffering=0) as file:
            yield from iter(partial(file.read, _CHUNK_BYTES), b"")

    target.parent.mkdir(parents=True, exist_ok=True)
    write_file(target, chunks)


def move(source: Path, target: Path) -> None:
    """Within one store, or between local folders."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if is_remote(source) and is_remote(target):
        source.rename(target)
    else:
        shutil.move(source, target)


def remove_tree(folder: Path) -> None:
    """If it is there."""
    if is_remote(folder):
        folder.remove_tree()
    else:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def staged(folder: Path, last: str | None = None) -> Iterator[Path]:
    """A local folder whose files are in `folder` after the block. The one named `last` arrives last."""
    if not is_remote(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="shardtrain-") as scratch:
        yield (local := Path(scratch))
        names = [path.relative_to(local).as_posix() for path in local.rglob("*") if path.is_file()]
        concurrently(lambda name: copy_file(local / name, folder / name), set(names) - {last})
        if last:
            copy_file(local / last, folder / last)


def local_copy(folder: Path, without: Collection[str] = ()) -> Path:
    """For a library that reads only local folders. A remote one's copy lasts as long as the process.

    `without` are patterns for the names of large files that it need not have.
    """
    if not is_remote(folder):
        return folder
    files = [file for file in folder.files() if not any(fnmatch(file.name, each) for each in without)]
    return _download(folder, tuple((file, file.stat()) for file in files))


@cache
def _download(folder: RemotePath, versions: tuple[tuple[RemotePath, object], ...]) -> Path:
    scratch = tempfile.mkdtemp(prefix="shardtrain-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    local = Path(scratch, folder.name)
    concurrently(lambda file: copy_file(file, local / file.relative_to(folder)), dict(versions))
    return local
