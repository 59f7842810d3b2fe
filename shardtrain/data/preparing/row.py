"""One row of a user's file, with where it stands."""

import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, TextIO

from shardtrain.errors import UserError

LONGEST_ROW = 50_000_000  # characters: some fifteen times the longest novels

_PRINTED_LIST = re.compile(r"""\[\s*+(['"].*['"]|\{.*\}|\d[\d\s,.]*+)\s*+\]""", re.DOTALL)
_COLUMNS_NAMED = 4
_FIELDS_NAMED = 12


class Row(NamedTuple):
    where: str
    fields: dict[str, Any]
    unread: tuple[str, ...] = ()
    """The columns of its table that were left out."""
    class_names: Mapping[str, list[str]] = MappingProxyType({})
    """For each of its table's columns that `datasets` calls a ClassLabel, the names of the ids."""
    decimal_comma: bool = False
    """Whether its file is of a kind in which 3,5 is a number."""

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.where}: {problem}")

    def string(self, name: str, value: Any) -> str:
        """`value` as text that can be encoded. A number is its digits, as in a .csv file."""
        if type(value) is int or (type(value) is float and math.isfinite(value)):
            return str(value)
        if not isinstance(value, str):
            raise self.error(f"'{name}' must be text, not {json.dumps(value, default=str):.60}.")
        if len(value) > LONGEST_ROW:
            raise too_long(self.where)
        try:
            value.encode()
        except UnicodeEncodeError as error:
            half = ascii(value[error.start])
            raise self.error(f"'{name}' holds {half}, which is half of a character. Remove it.") from None
        return value


class Columns:
    """The names that a format reads, the usual ones first. A file may write them in any case."""

    def __init__(self, names: Collection[str], advice: str = "") -> None:
        self._names, self._advice = dict.fromkeys(names), advice
        self._spelling = {name.casefold(): name for name in names}

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def spelt(self, name: str) -> str:
        if name in self._names:
            return name
        name = name.lstrip("\ufeff").strip()
        return self._spelling.get(name.casefold(), name)

    def respelt(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Of `Text` and `text` in one row, the first stays as it is."""
        return {
            name if (spelt := self.spelt(name)) in fields else spelt: value for name, value in fields.items()
        }

    def missing(self, where: str, found: str) -> UserError:
        names = " or ".join(map(repr, islice(self._names, _COLUMNS_NAMED)))
        return UserError(f"{where}: no column is named {names}; {found}.{self._advice}")


def lines_of(path: Path, file: TextIO) -> Iterator[str]:
    """A line that is too long is refused before it is whole in memory."""
    for number, line in enumerate(iter(partial(file.readline, LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise too_long(f"{path}:{number}")
        yield line


def too_long(where: str) -> UserError:
    return UserError(
        f"{where}: the row has more than {LONGEST_ROW:,} characters, which is the limit. "
        "Split or remove it. A document of any size can be a .txt file of its own."
    )


def too_deep(where: str) -> UserError:
    return UserError(f"{where}: the row is nested too deeply to be read. Correct or remove it.")


def is_printed_list(text: str) -> bool:
    """As pandas and `datasets` write a list into a cell of a .csv file."""
    return bool(_PRINTED_LIST.fullmatch(text.strip()))


def some_fields(names: Iterable[str]) -> str:
    """For a message. A table may have thousands."""
    listed: Sequence[str] = list(names)
    more = f" and {len(listed) - _FIELDS_NAMED:,} more" if len(listed) > _FIELDS_NAMED else ""
    return ", ".join(listed[:_FIELDS_NAMED]) + more or "nothing"
