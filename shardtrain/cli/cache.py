"""`shardtrain cache`."""

import time
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shardtrain.cli.arguments import size_in_bytes
from shardtrain.config.problems import counted
from shardtrain.errors import UserError
from shardtrain.terminal import format_bytes, printable

if TYPE_CHECKING:
    from shardtrain.data.preparing.cache_upkeep import Listed

_DAY_S = 24 * 3600


class Action(StrEnum):
    list = "list"
    prune = "prune"


def cache(
    action: Annotated[
        Action, typer.Argument(help="prune removes entries that no job is using.")
    ] = Action.list,
    cache_dir: Annotated[
        Path | None, typer.Option(help="A recipe's data.cache_dir. Default: ~/.cache/shardtrain.")
    ] = None,
    older_than: Annotated[
        float | None, typer.Option(metavar="DAYS", min=0, help="Prune only what was last used before that.")
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Prune the longest unused, until this much is left.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be pruned.")] = False,
) -> None:
    """List or prune the prepared data. What is pruned is prepared again when a run needs it."""
    from shardtrain.data.preparing.cache import default_root
    from shardtrain.data.preparing.cache_upkeep import is_in_use, list_entries, remove

    if action is Action.list and (older_than is not None or max_size or dry_run):
        raise UserError("--older-than, --max-size and --dry-run are for `shardtrain cache prune`.")
    if cache_dir is not None and not cache_dir.is_dir():
        raise UserError(f"--cache-dir: there is no folder {cache_dir}.")
    limit = -1 if max_size is None else size_in_bytes(max_size, "--max-size")
    entries = list_entries(root := cache_dir or default_root())
    left = sum(entry.size for entry in entries)
    if action is Action.list:
        for entry in entries:
            _show(entry, "in use" if is_in_use(entry) else "")
        print(printable(f"{format_bytes(left)} in {root}."))
        return
    freed, kept = 0, 0
    for entry in entries:
        is_recent = older_than is not None and time.time() - entry.used_at < older_than * _DAY_S
        if left - freed <= limit or is_recent:
            break
        if is_in_use(entry) is False if dry_run else remove(entry):
            freed += entry.size
            _show(entry, "to remove" if dry_run else "removed")
        else:
            kept += 1
            _show(entry, "in use")
    in_use = f", with {counted(kept, 'folder')} in use" if kept else ""
    verb = "Would free" if dry_run else "Freed"
    print(printable(f"{verb} {format_bytes(freed)}, leaving {format_bytes(left - freed)} in {root}{in_use}."))


def _show(entry: "Listed", state: str) -> None:
    kind, _, digest = entry.folder.name.partition("-")
    used = datetime.fromtimestamp(entry.used_at).strftime("%Y-%m-%d %H:%M")
    name = f"{kind}-{digest[:8]}"
    print(
        printable(f"{name:<20}  {format_bytes(entry.size):>8}  {used}  {state:<9}  {entry.source}".rstrip())
    )
