"""Cutting files into parts that take about as long to prepare. A cut depends on its file alone."""

import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from shardtrain.data.preparing.files import HubDataset, Source, total_bytes
from shardtrain.data.preparing.row import LONGEST_ROW, too_long
from shardtrain.storage import read_range

_LEAST_BYTES, _MOST_BYTES = 1 << 20, 1 << 26  # of a part of a file: a second to a minute of tokenizing
_PARTS_OF_A_FILE = 16
_TINY_BYTES = 1 << 16
_FEW_FILES = 32
_BYTES_SEARCHED = 1 << 16


class Part(NamedTuple):
    """One of so many consecutive parts of a file."""

    number: int = 0
    of: int = 1

    def share(self, count: int) -> range:
        return range(count * self.number // self.of, count * (self.number + 1) // self.of)


WHOLE = Part()


def in_parts(
    sources: Sequence[Source], most_parts: Callable[[Source], int]
) -> Iterator[tuple[list[Source], Part, int]]:
    """A part of a large file or of a dataset, a whole file, or some tiny ones; and their bytes, if known."""
    tiny: list[Source] = []
    tiny_bytes = 0
    for source in sources:
        size = 0 if isinstance(source, HubDataset) else max(1, total_bytes([source]))
        is_tiny = 0 < size < _TINY_BYTES and len(sources) > _FEW_FILES
        if is_tiny:
            tiny.append(source)
            tiny_bytes += size
        # A file's own path says whether it ends a group, so that a new file changes no other group.
        ends_group = zlib.crc32(str(source).encode(errors="replace")) % _LEAST_BYTES < max(size, 1024)
        if tiny and (ends_group or not is_tiny):
            yield tiny, WHOLE, tiny_bytes
            tiny, tiny_bytes = [], 0
        if not is_tiny:
            count = most_parts(source)
            if size:
                count = min(count, max(1, min(size // _LEAST_BYTES, _PARTS_OF_A_FILE), size // _MOST_BYTES))
            for part in (Part(number, count) for number in range(count)):
                yield [source], part, len(part.share(size))
    if tiny:
        yield tiny, WHOLE, tiny_bytes


def lines_in(path: Path, part: Part) -> bytes:
    """The lines of a UTF-8 file that begin in a part of its bytes."""
    size = path.stat().st_size
    span = part.share(size)
    return read_range(path, _line_start(path, span.start, size), _line_start(path, span.stop, size))


def _line_start(path: Path, place: int, size: int) -> int:
    if place == 0:
        return 0
    for start in range(place - 1, size, _BYTES_SEARCHED):
        if end := re.search(b"[\r\n]", read_range(path, start, start + _BYTES_SEARCHED)):
            return start + end.end()
        if start - place > 4 * LONGEST_ROW:
            raise too_long(str(path))
    return size
