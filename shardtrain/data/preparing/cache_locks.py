"""Which cache entries are in use. A process locks one byte of one file for each, until it ends.

That takes one descriptor however many entries there are, needs no right to write, and leaves nothing stale.
"""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

LOCKS = "in-use"
PIECE = "_piece"  # ends the kind of an entry that is one of a corpus's many
_BYTES_FOR_PIECES = 1 << 13  # the kernel walks through a file's locks for each new one, and joins neighbours


def hold(entry: Path) -> None:
    """Waits while the entry is being removed."""
    with suppress(OSError):  # a cache that someone else fills, or a file system without locks
        fcntl.lockf(_descriptor(entry.parent.resolve()), fcntl.LOCK_SH, 1, _byte(entry))


@contextmanager
def unless_held(entry: Path) -> Iterator[bool]:
    """Yields whether no other process uses the entry. If none does, none can begin to inside the block."""
    try:
        descriptor = _descriptor(entry.parent.resolve())
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _byte(entry))
    except (BlockingIOError, PermissionError):
        yield False
        return
    try:
        yield True
    finally:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, _byte(entry))


@cache
def _descriptor(root: Path) -> int:
    """Never closed, since closing any descriptor of a file drops all of a process's locks on it."""
    try:
        return os.open(root / LOCKS, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError:
        return os.open(root / LOCKS, os.O_RDONLY)


def _byte(entry: Path) -> int:
    """One for an entry, its unfinished folder and its builder's lock."""
    byte = int.from_bytes(hashlib.sha256(entry.stem.encode()).digest()[:7])
    return byte % _BYTES_FOR_PIECES if f"{PIECE}-" in entry.stem else byte
