"""What the formats share whose samples are rows: chats, preferences, pairs and labelled texts."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np

from shardtrain.data.formats.base import Format
from shardtrain.data.formats.fields import Fields
from shardtrain.data.formats.findings import Findings
from shardtrain.data.preparing.cache import ArrayFile, CacheEntry, Writer, cached
from shardtrain.data.preparing.files import Selection, Source, bytes_to_read, signature
from shardtrain.data.preparing.progress import progress
from shardtrain.data.preparing.row import Row, too_deep
from shardtrain.data.preparing.rows import ROW_SUFFIXES, read_rows
from shardtrain.data.preparing.text_files import Reading

Read = TypeVar("Read")

# Raise it whenever a row would give other tokens or another loss, so that no older entry is taken for it.
_REVISION = 4
_NO_LIMIT = 2**31
_ROWS_AT_ONCE = 512
_CHARACTERS_AT_ONCE = 1 << 21
_EDGES_AT_ONCE = 1 << 20


class RowFormat(Format):
    suffixes: tuple[str, ...] = ROW_SUFFIXES
    tokenizes = ragged = True

    @property
    def seq_len(self) -> int:
        return self.config.seq_len or self.purpose.traits.context or _NO_LIMIT

    @property
    def advice_on_length(self) -> str:
        """To follow a sentence on what was too long."""
        if self.config.seq_len is None:
            return " That is the most that the model takes."
        return " A larger data.seq_len keeps more."

    def entry(
        self,
        selection: Selection,
        kind: str,
        settings: Any,
        build: Callable[[Selection, Writer], dict[str, Any]],
    ) -> CacheEntry:
        """`settings`, as JSON, are the format's own that the result depends on."""
        shared = [self.seq_len, self.config.encoding, _REVISION]
        inputs = [signature(selection.sources), self.tokenizer.identity(), settings, shared]
        return cached(self.config, kind, inputs, partial(build, selection))

    def rows_of(self, source: Source, columns: Collection[str], reading: Reading) -> Iterator[Row]:
        return read_rows(source, columns, reading)

    def read(
        self,
        selection: Selection,
        columns: Collection[str],
        findings: Findings,
        read: Callable[[Fields], Read],
    ) -> Iterator[list[tuple[Row, Read]]]:
        """Each row with what `read` makes of it, as many at a time as a tokenizer is best given."""
        with progress(f"Tokenizing {selection.key}", bytes_to_read(selection.sources)) as advance:
            reading, some, before = Reading(self.config.encoding, advance, findings.notes), [], 0
            rows = (
                (row, source)
                for source in selection.sources
                for row in self.rows_of(source, columns, reading)
            )
            for row, source in rows:
                try:
                    some.append((row, read(fields := Fields(row, source))))
                except RecursionError:
                    raise too_deep(row.where) from None
                for name in fields.unread():
                    findings.unread.add(name, row.where)
                if len(some) == _ROWS_AT_ONCE or reading.done - before > _CHARACTERS_AT_ONCE:
                    yield some
                    some, before = [], reading.done
            if some:
                yield some


def longest_span(edges: ArrayFile) -> tuple[int, int]:
    """The largest step between two edges, and the index of the first."""
    longest = (0, 0)
    for start in range(0, len(edges) - 1, _EDGES_AT_ONCE):
        lengths = np.diff(edges[start : start + _EDGES_AT_ONCE + 1])
        longest = max(longest, (int(lengths.max()), start + int(lengths.argmax())))
    return longest
