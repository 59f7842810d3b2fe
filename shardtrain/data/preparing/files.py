"""From the paths, globs and ids in a recipe to the files and datasets that they name."""

import glob
import os
import re
import sys
import sysconfig
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardtrain.config.loading.paths import any_case_extension
from shardtrain.config.schema.data import Files
from shardtrain.errors import UserError
from shardtrain.storage import as_path, is_remote

OTHER_KIND = "of a kind that this format does not read"
JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".ldjson", ".json")
# The module whose `open` reads each.
COMPRESSIONS = {
    ".gz": "gzip",
    ".bz2": "bz2",
    ".xz": "lzma",
    ".zst": "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd",
}

_STANDARD_LIBRARY = "builtin:python-stdlib"
_BARE_DATASET_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_CLUTTER = {"__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini"}


@dataclass(frozen=True)
class HubDataset:
    """What follows `hf:`: ID, ID:SPLIT or ID:SUBSET:SPLIT. An ID may end in @REVISION."""

    name: str
    held_out: bool
    commits: list[str] = field(default_factory=list, compare=False)
    """Reading it from the hub adds the commit that was read."""


Source = Path | HubDataset


@dataclass
class Selection:
    """What one key of the recipe names."""

    key: str
    sources: list[Source] = field(default_factory=list)
    """In a fixed order."""
    skipped: dict[Path, str] = field(default_factory=dict)
    """The files in its folders and globs that are not read, each with the reason."""
    named: set[Path] = field(default_factory=set)
    """The files that the recipe spells out."""

    @property
    def paths(self) -> list[Path]:
        return [source for source in self.sources if not isinstance(source, HubDataset)]

    def skip(self, paths: Iterable[Path], reason: str) -> None:
        self.skipped |= dict.fromkeys(paths, reason)
        self.sources = [source for source in self.sources if source not in self.skipped]


def entries(files: Files) -> list[str]:
    return [files] if isinstance(files, str) else files


def kind_of(path: Path) -> str:
    """The extension, in lower case and under that of any compression."""
    return _uncompressed(path).suffix.lower()


def select(files: Files, key: str, suffixes: Collection[str]) -> Selection:
    """Of a folder, the files whose kind is one of `suffixes`."""
    selection, others = Selection(key), []
    for entry in entries(files):
        if entry == _STANDARD_LIBRARY:
            selection.sources += sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
        elif entry.startswith("builtin:"):
            raise UserError(f"{key}: there is no {entry}. The built-in corpus is {_STANDARD_LIBRARY}.")
        elif _is_dataset_id(entry):
            selection.sources.append(
                HubDataset(entry.removeprefix("hf:"), held_out=key.startswith("data.eval"))
            )
        elif (path := as_path(entry)).is_file():
            selection.sources.append(path.with_status() if is_remote(path) else path)
            selection.named.add(path)
        else:
            wanted, rest = _find_files(entry, key, suffixes)
            selection.sources += wanted
            others += rest
    if not selection.sources:
        raise UserError(f"{key}: names no file.")
    found = set(selection.paths)
    selection.skip((path for path in others if path not in found), OTHER_KIND)
    twins = (path for path in found - selection.named if path != _uncompressed(path) in found)
    selection.skip(sorted(twins), "with an uncompressed copy")
    exported = {path.with_suffix("") for path in map(_uncompressed, found) if kind_of(path) != ".xlsx"}
    workbooks = (path for path in found - selection.named if kind_of(path) == ".xlsx")
    selection.skip(
        sorted(p for p in workbooks if p.with_suffix("") in exported), "with an export of that name"
    )
    return selection


def matches(entry: str, key: str) -> list[Path]:
    """The files and folders that a path or glob names. In a glob, the extension matches in any case."""
    if _exists(path := as_path(entry)):
        return [path]
    if not _is_glob(entry):
        raise UserError(f"{key}: {entry} does not exist.")
    any_case = any_case_extension(entry)
    if is_remote(path):
        folder = next(
            parent for parent in path.parents if not _is_glob(str(parent)) or parent == parent.parent
        )
        found: list[Path] = [*folder.glob(any_case.removeprefix(f"{folder}/"), long=True)]
    else:
        found = sorted(map(Path, glob.glob(any_case, recursive=True)))  # noqa: PTH207 (the pattern is absolute)
    if not found:
        raise UserError(f"{key}: nothing matches {entry}.")
    return [path for path in found if _CLUTTER.isdisjoint(path.parts)]


def files_under(folder: Path) -> list[Path]:
    """At any depth, without the hidden files and other clutter that tools leave behind."""
    if is_remote(folder):
        return [
            file
            for file in folder.files(long=True)
            if not any(map(is_clutter, file.relative_to(folder).parts))
        ]
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_refuse_unreadable):
        folders[:] = [name for name in folders if not is_clutter(name)]
        found += [Path(parent, name) for name in names if not is_clutter(name)]
    return sorted(found)


def is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name in _CLUTTER


def signature(sources: Iterable[Source]) -> list[Any]:
    """Something that changes whenever the sources do, and takes no reading."""
    parts: list[Any] = []
    for source in sources:
        if isinstance(source, HubDataset):
            folder = Path(source.name.partition(":")[0]).absolute()
            parts.append([source.name, source.held_out, folder.is_dir() and signature(files_under(folder))])
        elif is_remote(source):
            parts.append([str(source), source.stat().st_size, source.stat().etag])
        else:
            status = _status(source)
            # ctime too, since `cp -p` and `rsync` can put new content under an old mtime.
            parts.append([str(source), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return parts


def total_bytes(sources: Iterable[Source]) -> int:
    return sum(_status(source).st_size for source in sources if not isinstance(source, HubDataset))


def bytes_to_read(sources: Collection[Source]) -> int:
    """0 where that cannot be known beforehand."""
    compressed = any(not isinstance(each, HubDataset) and each != _uncompressed(each) for each in sources)
    return 0 if compressed else total_bytes(sources)


def unreadable(error: OSError, path: Path) -> UserError:
    return UserError(f"{path}: cannot be read: {error.strerror or error}.")


def _exists(path: Path) -> bool:
    """This and `_is_folder` spare a listing of a remote folder, which may hold millions of files."""
    if not is_remote(path):
        return path.exists()
    try:
        return bool(path.stat())
    except OSError as error:
        return isinstance(error, IsADirectoryError)


def _is_folder(path: Path) -> bool:
    return not path.is_file() if is_remote(path) else path.is_dir()


def _is_dataset_id(entry: str) -> bool:
    is_bare = _BARE_DATASET_ID.fullmatch(entry) and not Path(entry).exists()
    return bool(is_bare) or (entry.startswith("hf:") and not entry.startswith("hf://"))


def _find_files(entry: str, key: str, suffixes: Collection[str]) -> tuple[list[Path], list[Path]]:
    """The files of a folder or glob to read, and its others."""
    # `*.md` says what it wants. `corpus/*`, like a folder, takes the kinds that we know.
    names_its_kind = not _is_glob(Path(entry).suffix or Path(entry).name)
    wanted: dict[Path, bool] = {}  # `corpus/**` matches a folder and also what is in it
    for match in matches(entry, key):
        for path in files_under(match) if _is_folder(match) else [match]:
            wanted[path] = wanted.get(path) or kind_of(path) in suffixes or (names_its_kind and path == match)
    if not any(wanted.values()):
        raise UserError(f"{key}: {entry} holds no file that ends in {', '.join(suffixes)}.")
    return [path for path in wanted if wanted[path]], [path for path in wanted if not wanted[path]]


def _uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def _is_glob(text: str) -> bool:
    return any(character in text for character in "*?[")


def _status(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        raise unreadable(error, path) from error


def _refuse_unreadable(error: OSError) -> None:
    raise unreadable(error, Path(error.filename)) from error
