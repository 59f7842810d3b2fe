"""Digests of files and folders by their content, so that they may move, at a bounded cost."""

import glob
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from shardtrain.checkpoint.format import MANIFEST
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.storage import concurrently, read_range
from shardtrain.storage.store import REQUESTS_AT_ONCE
from shardtrain.training.resuming.output_dir import STARTED

# For each kind of file, so that a million images do not crowd out the table of their labels.
MOST_BYTES_READ = 2**30
MOST_FILES_READ = 20_000
MOST_FILES_LISTED = 2_000_000
_PIECE_BYTES = 2**20

_NO_DATA = re.compile(r"^\.|^(__pycache__|site-packages|cache)$|\.(lock|log|out|err|pyc?|tmp)$")
_OF_A_PROJECT = re.compile(r"\.(html|ipynb|md|sbatch|sh|toml|ya?ml)$")


def named_files(name: str, value: str, output_dir: Path) -> dict[str, Path] | None:
    """The files of the folder or glob in the argument `name`, by their paths within it, if it is one."""
    is_path = re.search(r"\w", value) or (value.startswith(".") and re.search("root|dir|folder|path", name))
    if is_path and os.path.isdir(value):  # noqa: PTH112  it takes any text
        root = Path(value).resolve()
        is_project = Path.cwd().is_relative_to(root) or output_dir.resolve().is_relative_to(root)
        paths = islice(_walk(root, {output_dir.resolve()}), MOST_FILES_LISTED)
        return {
            str(path.relative_to(root)): path
            for path in paths
            if not (is_project and _OF_A_PROJECT.search(path.name))
        }
    if re.fullmatch(r"[^\0\n]*\*[^\0\n/]*\.\w+|\w[^\0\n]*/\*", value[-1024:]):
        matches = sorted(map(Path, islice(glob.iglob(value, recursive=True), MOST_FILES_LISTED)))  # noqa: PTH207
        if files := [path.absolute() for path in matches if path.is_file()]:
            root = Path(os.path.commonpath([path.parent for path in files]))
            return {str(path.relative_to(root)): path for path in files}
    return None


def of_collection(files: Mapping[str, Path], key: str, resumed: Checkpoint | None) -> str:
    """`DIGEST@TIME`, with the time of the newest file.

    Files that have appeared since, and before the run last wrote anything, are taken for its own cache.
    """
    digest = files_digest(files)
    if resumed is not None and "@" in (recorded := resumed.manifest.identity.get(key, "")):
        before, _, since = recorded.partition("@")
        if digest == before:
            return recorded
        signs_of_life = (resumed.path / MANIFEST, resumed.path.parents[1] / "metrics.jsonl")
        until = max(map(_modified_at, signs_of_life))
        others = {
            name: path for name, path in files.items() if not float(since) < _modified_at(path) <= until
        }
        if len(others) < len(files) and files_digest(others) == before:
            return recorded
    return f"{digest}@{max(map(_modified_at, files.values()), default=0.0)!r}"


def files_digest(files: Mapping[str, Path]) -> str:
    """Of every name and size, and of all the content, or past the limits, of evenly spaced parts of it."""
    sizes = {name: _size(files[name]) for name in sorted(files)}
    digest = hashlib.sha256(repr(sizes).encode(errors="replace") if len(files) > 1 else b"")
    kinds = defaultdict(list)
    for name in sizes:
        kinds[files[name].suffix.lower()].append(name)
    for names in kinds.values():
        chosen = names[:: -(-len(names) // MOST_FILES_READ)]
        share = MOST_BYTES_READ / max(MOST_BYTES_READ, sum(sizes[name] for name in chosen))
        for name in chosen:
            with suppress(OSError):  # the user's code will say so, if it needs the file
                for piece in _pieces(files[name], sizes[name], int(sizes[name] * share)):
                    digest.update(piece)
    return f"{sum(sizes.values())} {digest.hexdigest()}"


def _pieces(path: Path, size: int, wanted: int) -> Iterator[bytes]:
    length = min(wanted, _PIECE_BYTES)
    count = -(-wanted // _PIECE_BYTES)
    stride = length if wanted == size else (size - length) // max(count - 1, 1)
    for first in range(0, count, REQUESTS_AT_ONCE):
        starts = (index * stride for index in range(first, min(count, first + REQUESTS_AT_ONCE)))
        yield from concurrently(lambda start: read_range(path, start, start + length), starts)


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """In a fixed order, through links, and around the folders of other runs."""
    seen.add(folder.resolve())
    with suppress(OSError):
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if _NO_DATA.search(entry.name):
                continue
            if entry.is_file():
                yield Path(entry)
            elif entry.is_dir() and Path(entry).resolve() not in seen and not Path(entry, STARTED).exists():
                yield from _walk(Path(entry), seen)


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def _modified_at(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0.0
