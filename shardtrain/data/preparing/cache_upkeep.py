"""Listing the cache, and removing what no job uses. Only files that an entry's writer made are touched."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shardtrain.data.preparing.cache import FORMAT_VERSION, MANIFEST
from shardtrain.data.preparing.cache_locks import unless_held
from shardtrain.errors import RunError

_NAME = re.compile(r"[a-z_]+-[0-9a-f]{32}(\.unfinished(-[0-9a-f-]+)?)?")


@dataclass(frozen=True)
class Listed:
    folder: Path
    files: list[Path]
    size: int
    used_at: float
    source: str  # in words; empty if the entry does not say


def list_entries(root: Path) -> list[Listed]:
    """The longest unused first. A later release's entries are its own to prune."""
    entries = []
    for folder in (root / f"v{FORMAT_VERSION}").glob("*"):
        if _NAME.fullmatch(folder.name) and folder.is_dir() and not folder.is_symlink():
            # It has just been finished or removed, or it is not ours.
            with suppress(OSError, ValueError, KeyError, TypeError):
                entries.append(_describe(folder))
    return sorted(entries, key=lambda entry: (entry.used_at, entry.folder))


def is_in_use(entry: Listed) -> bool | None:
    """None where that cannot be found out."""
    try:
        with unless_held(entry.folder) as is_free:
            return not is_free
    except OSError:
        return None


def remove(entry: Listed) -> bool:
    """Returns False, and leaves it, if a job uses it."""
    try:
        with unless_held(entry.folder) as is_free:
            if not is_free:
                return False
            for file in (*entry.files, entry.folder.with_suffix(".lock")):
                file.unlink(missing_ok=True)
            with suppress(OSError):  # it holds somebody's file
                entry.folder.rmdir()
            return True
    except OSError as error:
        raise RunError(f"Cannot lock and remove {entry.folder}: {error.strerror}.") from error


def _describe(folder: Path) -> Listed:
    if folder.suffix:
        source, files = "unfinished", [*folder.glob("*.bin"), folder / MANIFEST]
    else:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        names = {f"{name}.bin" for name in manifest["arrays"]}
        # The manifest goes last, so that a pruning that is cut short can be finished.
        files = [*(file for file in folder.iterdir() if file.name in names), folder / MANIFEST]
        source = str(manifest.get("source", ""))
    files = [file for file in files if file.is_file()]
    return Listed(folder, files, sum(file.lstat().st_size for file in files), folder.stat().st_mtime, source)
