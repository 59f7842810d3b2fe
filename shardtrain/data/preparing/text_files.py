"""Opening a user's text file."""

import importlib
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from shardtrain.data.preparing.files import COMPRESSIONS, JSON_SUFFIXES, kind_of, unreadable
from shardtrain.errors import ShardtrainError, UserError

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
# Excel's, one for each script: among the Latin ones, a file with few accents would be a toss-up.
_CODE_PAGES = ("cp1252", "cp1251", "cp932", "cp949", "gb18030")
_BYTES_LOOKED_AT = 1 << 20


class Occurrences(dict[str, tuple[int, str]]):
    """For each thing that was found in the data: how often, and where first."""

    def add(self, what: str, where: str) -> None:
        count, first = self.get(what, (0, where))
        self[what] = count + 1, first


@dataclass
class Reading:
    """One pass over some files."""

    encoding: str | None = None
    """`data.encoding`."""
    show_progress: Callable[[int], None] = lambda _: None
    notes: Occurrences = field(default_factory=Occurrences)
    """Sentences for the user, on what was skipped or guessed."""
    done: int = 0
    """About as many as the characters that were read."""

    def advance(self, characters: int) -> None:
        self.done += characters
        self.show_progress(characters)


@contextmanager
def open_text(path: Path, reading: Reading | None = None) -> Iterator[TextIO]:
    """Decompressed, decoded, and with every kind of line ending read as a newline."""
    reading = reading or Reading()
    try:
        encoding = reading.encoding or encoding_of(path)
        if not reading.encoding and encoding in _CODE_PAGES:
            reading.notes.add(f"read as {encoding}. If it is not, name it in data.encoding.", str(path))
        with _open(path, "rt", encoding="utf-8-sig" if encoding == "utf-8" else encoding) as file:
            yield file
    except UnicodeError:
        raise UserError(
            f"{path}:{_undecodable_line(path, encoding)}: this is not {encoding.upper()} text. "
            "Save it as UTF-8, or name its encoding in data.encoding."
        ) from None
    except OSError as error:
        raise unreadable(error, path) from error
    except ShardtrainError:
        raise
    except Exception as error:  # each decompressor has errors of its own
        if path.suffix.lower() not in COMPRESSIONS:
            raise
        raise UserError(f"{path}: cannot be decompressed: {error}. Fetch or compress it again.") from error


def encoding_of(path: Path) -> str:
    import chardet

    with _open(path, "rb") as file:
        head = file.read(_BYTES_LOOKED_AT)
    known = _UNICODE if kind_of(path) in JSON_SUFFIXES else _UNICODE + _CODE_PAGES  # JSON is Unicode
    found = chardet.detect(
        head, max_bytes=_BYTES_LOOKED_AT, include_encodings=known, no_match_encoding=None, compat_names=False
    )
    return "utf-8" if found["encoding"] in (None, "ascii") else str(found["encoding"])


@contextmanager
def _open(path: Path, mode: str, **options: Any) -> Iterator[Any]:
    with path.open("rb") as file:
        if module := COMPRESSIONS.get(path.suffix.lower()):
            with importlib.import_module(module).open(file, mode, **options) as decompressed:
                yield decompressed
        else:
            with file if mode == "rb" else io.TextIOWrapper(file, **options) as plain:
                yield plain


def _undecodable_line(path: Path, encoding: str) -> int:
    try:
        with _open(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            return next((n for n, line in enumerate(file, 1) if re.search("[\udc80-\udcff]", line)), 1)
    except UnicodeError:  # only some encodings can escape every byte
        return 1
