"""The values of a label column, and whether they are classes or numbers to predict."""

import json
import math
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardtrain.data.preparing.rows import Row, is_printed_list

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+", re.ASCII)
_LARGEST = 3e38  # that fp32 holds


class Label(NamedTuple):
    name: str
    number: float  # NaN for a word

    @property
    def has_fraction(self) -> bool:
        return not (math.isnan(self.number) or self.number.is_integer())


def read_label(row: Row, column: str, regression: bool | None) -> Label:
    """The same in every kind of file: 1, 1.0 and "1" are one label, and so are true and "TRUE"."""
    if (value := row.fields.get(column)) is None and column not in row.fields:
        others = ", ".join((*row.fields, *row.unread))
        raise row.error(
            f"the row has no '{column}', only: {others}. data.label_field names the field to read."
        )
    if isinstance(value, list | dict) or (isinstance(value, str) and is_printed_list(value)):
        raise row.error(
            f"'{column}' must be one class or one number, not {json.dumps(value, default=str):.60}."
        )
    if (names := row.class_names.get(column)) and isinstance(value, int):
        if not 0 <= value < len(names):
            raise row.error(f"'{column}' is {value}, which marks a row without a label. Remove such rows.")
        return Label(str(value), float(value)) if regression else Label(names[value], math.nan)
    written = row.string(column, "" if value is None else str(value))
    name = unicodedata.normalize("NFC", " ".join(written.split()))
    if name.lower() in ("", "nan"):
        raise row.error(f"'{column}' is empty. Fill it in, or remove the row.")
    if isinstance(value, float) or _NUMBER.fullmatch(name):
        if abs(number := float(name)) > _LARGEST:
            raise row.error(f"'{column}' is {name:.60}, which is too large to train on.")
        return Label(re.sub(r"\.0*$", "", name) if number.is_integer() else name, number)
    if regression is not False and _DECIMAL_COMMA.fullmatch(name):
        raise row.error(
            f"'{column}' is {name}. Write a number with a point, or if this names a class, "
            "set task.regression: false."
        )
    if regression:
        raise row.error(f"'{column}' is {name!r:.60}, and regression needs a number.")
    return Label(name.lower() if name.lower() in ("true", "false") else name, math.nan)


@dataclass
class SeenLabels:
    """The labels of one key's files. It is stored as JSON."""

    classes: dict[str, list[Any]] = field(default_factory=dict)
    """Each one's code, its number of rows, and the first of them."""
    first_word: list[str] | None = None
    first_fraction: list[str] | None = None
    """The place and the label."""
    declared: list[str] | None = None
    """The classes in the order of their ids, if the table has them."""

    def code_of(self, label: Label, where: str, regression: bool | None) -> int:
        """-1 for what cannot be a class, of which there may be as many as rows."""
        if math.isnan(label.number):
            self.first_word = self.first_word or [where, label.name]
        if label.has_fraction:
            self.first_fraction = self.first_fraction or [where, label.name]
        if regression or (label.has_fraction and regression is None):
            return -1
        entry = self.classes.setdefault(label.name, [len(self.classes), 0, where])
        entry[1] += 1
        return entry[0]


def in_order(classes: set[str]) -> list[str]:
    """Numbers by their value, so that the labels 0 to 11 keep their ids."""
    with suppress(ValueError):
        return sorted(classes, key=lambda name: (float(name), name))
    return sorted(classes)
