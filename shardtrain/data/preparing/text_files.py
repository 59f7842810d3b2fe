"""Opening a user's text file."""

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from shardtrain.data.preparing.files import COMPRESSIONS, unreadable
from shardtrain.errors import UserError


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Decompressed, without a byte order mark, and with every kind of line ending read as a newline."""
    try:
        with _open(path, encoding="utf-8-sig") as file:
            # UTF-16 without a byte order mark is often valid UTF-8. A stray NUL in real text is let through.
            head = file.buffer.peek(1024)[:1024]
            if head.count(0) > 1 + len(head) // 32:
                raise UserError(f"{path}:1: this is not UTF-8 text: it holds NUL bytes. Save it as UTF-8.")
            yield file
    except UnicodeDecodeError:
        raise UserError(
            f"{path}:{_undecodable_line(path)}: this is not UTF-8 text. Save it as UTF-8."
        ) from None
    except OSError as error:
        raise unreadable(error, path) from error
    except UserError:
        raise
    except Exception as error:  # each decompressor has errors of its own
        if path.suffix.lower() not in COMPRESSIONS:
            raise
        raise UserError(f"{path}: cannot be decompressed: {error}. Fetch or compress it again.") from error


def _open(path: Path, **options: str) -> Any:
    module = importlib.import_module(COMPRESSIONS.get(path.suffix.lower(), "io"))
    return module.open(path, "rt", **options)


def _undecodable_line(path: Path) -> int:
    with _open(path, encoding="utf-8", errors="surrogateescape") as file:
        return next(number for number, line in enumerate(file, 1) if re.search("[\udc80-\udcff]", line))
