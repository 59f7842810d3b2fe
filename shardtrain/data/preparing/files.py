"""From the paths, globs and ids in a recipe to the files and datasets that they name."""

import glob
import os
import re
import sysconfig
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardtrain.config.paths import any_case_extension
from shardtrain.config.schema.data import Files
from shardtrain.errors import UserError

_STANDARD_LIBRARY = "builtin:python-stdlib"
_BARE_DATASET_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_CLUTTER = {"__MACOSX", "__pycache__"}


@dataclass(frozen=True)
class HubDataset:
    """What follows `hf:`: ID, ID:SPLIT or ID:SUBSET:SPLIT."""

    name: str
    held_out: bool


Source = Path | HubDataset


def entries(files: Files) -> list[str]:
    return [files] if isinstance(files, str) else files


def find_sources(files: Files, key: str, suffixes: Collection[str]) -> list[Source]:
    """What the recipe's `key` names, in a fixed order. Of a folder, that is the files with `suffixes`."""
    sources: list[Source] = []
    for entry in entries(files):
        if entry == _STANDARD_LIBRARY:
            sources += sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
        elif entry.startswith("builtin:"):
            raise UserError(f"{key}: there is no {entry}. The built-in corpus is {_STANDARD_LIBRARY}.")
        elif entry.startswith("hf:") or (_BARE_DATASET_ID.fullmatch(entry) and not Path(entry).exists()):
            sources.append(HubDataset(entry.removeprefix("hf:"), held_out=key == "data.eval"))
        else:
            sources += _find_files(entry, key, suffixes)
    if not sources:
        raise UserError(f"{key}: names no file.")
    return sources


def matches(entry: str, key: str) -> list[Path]:
    """The files and folders that a path or glob names. In a glob, the extension matches in any case."""
    if Path(entry).exists():
        return [Path(entry)]
    if not _is_glob(entry):
        raise UserError(f"{key}: {entry} does not exist.")
    any_case = any_case_extension(entry)
    found = sorted(map(Path, glob.glob(any_case, recursive=True)))  # noqa: PTH207 (the pattern is absolute)
    if not found:
        raise UserError(f"{key}: nothing matches {entry}.")
    return [path for path in found if _CLUTTER.isdisjoint(path.parts)]


def files_under(folder: Path, suffixes: Collection[str] | None = None) -> list[Path]:
    """At any depth, without the hidden files and other clutter that tools leave behind."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_refuse_unreadable):
        folders[:] = [name for name in folders if not name.startswith(".") and name not in _CLUTTER]
        found += [Path(parent, name) for name in names if not name.startswith((".", "~$"))]
    return sorted(path for path in found if suffixes is None or path.suffix.lower() in suffixes)


def signature(sources: Iterable[Source]) -> list[Any]:
    """Something that changes whenever the sources do, and takes no reading."""
    parts: list[Any] = []
    for source in sources:
        if isinstance(source, HubDataset):
            folder = Path(source.name.partition(":")[0]).absolute()
            parts.append([source.name, source.held_out, folder.is_dir() and signature(files_under(folder))])
        else:
            status = _status(source)
            # ctime too, since `cp -p` and `rsync` can put new content under an old mtime.
            parts.append([str(source), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return parts


def total_bytes(sources: Iterable[Source]) -> int:
    return sum(_status(source).st_size for source in sources if isinstance(source, Path))


def unreadable(error: OSError, path: Path) -> UserError:
    return UserError(f"{path}: cannot be read: {error.strerror or error}.")


def _find_files(entry: str, key: str, suffixes: Collection[str]) -> list[Path]:
    # `notes.md` and `*.md` say what they want. `corpus/*`, like a folder, takes the kinds that we know.
    names_its_kind = not _is_glob(Path(entry).suffix or Path(entry).name) or Path(entry).is_file()
    found: list[Path] = []
    for path in matches(entry, key):
        if path.is_dir():
            found += files_under(path, suffixes)
        elif names_its_kind or path.suffix.lower() in suffixes:
            found.append(path)
    if not found:
        raise UserError(f"{key}: {entry} holds no file that ends in {', '.join(suffixes)}.")
    return list(dict.fromkeys(found))  # `corpus/**` matches a folder and also what is in it


def _is_glob(text: str) -> bool:
    return any(character in text for character in "*?[")


def _status(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        raise unreadable(error, path) from error


def _refuse_unreadable(error: OSError) -> None:
    raise unreadable(error, Path(error.filename)) from error
