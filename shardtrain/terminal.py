"""Messages for people."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from shardtrain.redaction import redact

# Only the first rank shows this logger's info and warnings, so a message appears once a job.
log = logging.getLogger("shardtrain")

FAILURE_FILE = "SHARDTRAIN_FAILURE_FILE"  # set by `shardtrain.run`, which raises what the file holds

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out control characters, so that text from a user's file cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


@cache
def warn_once(message: str) -> None:
    log.warning(message)


def report_failure(message: str) -> None:
    """Say why the command ends."""
    message = redact(message)
    if path := os.environ.get(FAILURE_FILE):
        with suppress(OSError), Path(path).open("a", encoding="utf-8", errors="replace") as file:
            print(printable(message), file=file, flush=True)
            return
    print(printable(message), file=sys.stderr, flush=True)


@contextmanager
def quietly(logger: logging.Logger = log) -> Iterator[None]:
    """Logs only errors, for work that would say again what has been said once."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
