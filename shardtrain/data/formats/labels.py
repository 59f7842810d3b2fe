"""The values of a label column, and whether they are classes or numbers to predict."""

import json
import math
import re
import unicodedata
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardtrain.config.problems import did_you_mean
from shardtrain.data.formats.fields import Fields, as_list
from shardtrain.data.preparing.row import is_printed_list
from shardtrain.errors import UserError
from shardtrain.terminal import log

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+", re.ASCII)
# With a fraction after another sign, as in 1,200.5 or 1.200,5, it is plain which is which.
_WITH_THOUSANDS = re.compile(
    r"[-+]?\d{1,3}(?P<between>[,. '])\d{3}((?P=between)\d{3})*(?!(?P=between))[.,]\d+"
)
_LARGEST = 3e38  # that fp32 holds
_LONGEST = 1000  # characters
_NO_LABEL = re.compile(r"n/a|null|#(n/a|[a-z/0]+[!?])|-100", re.IGNORECASE)
_NO_NUMBER = re.compile(
    r"n\.?a\.?|none|nil|missing|unknown|[-+]?inf(inity)?|[-?.\u2013\u2014]+", re.IGNORECASE
)
_FEW_CLASSES = 20
FLAGS = {"0": False, "1": True, "false": False, "true": True}
_IF_CLASSES = "set task.regression: false."
# How numbers with a fraction are written. Some of these mean something else beside another.
_WAYS = {
    "one decimal": re.compile(r".*\.\d"),
    "a last zero": re.compile(r".*\.\d*[1-9]0+"),
    "a comma": re.compile(r".*,\d+"),
    "a point before three digits": re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}"),
}


class Label(NamedTuple):
    name: str
    number: float  # NaN for a word
    written: str = ""  # if it is a number, and was text

    @property
    def has_fraction(self) -> bool:
        return not (math.isnan(self.number) or self.number.is_integer())


def read_label(fields: Fields, column: str, regression: bool | None) -> Label | list[Label]:
    fields.require(column, "data.label_field")
    value = fields.take(column)
    if regression or (items := as_list(value)) is None:
        return label_of(fields, column, value, regression)
    labels = [label_of(fields, column, item, regression) for item in items]
    if regression is None and (odd := next((label for label in labels if label.has_fraction), None)):
        raise fields.row.error(
            f"'{column}' is a list with {odd.name} in it. A list has a row's classes, or a 0 or 1 for each "
            f"class. If this names a class, {_IF_CLASSES}"
        )
    return labels


def label_of(fields: Fields, column: str, value: Any, regression: bool | None) -> Label:
    """The same in every kind of file: 1, 1.0 and "1" are one label, and so are true and "TRUE"."""
    row = fields.row
    if isinstance(value, list | dict) or (isinstance(value, str) and is_printed_list(value)):
        raise row.error(
            f"'{column}' must be one class or one number, not {json.dumps(value, default=str):.60}."
        )
    if (names := row.class_names.get(column)) and isinstance(value, int):
        if not 0 <= value < len(names):
            raise row.error(f"'{column}' is {value}, which marks a row without a label. Remove such rows.")
        return Label(str(value), float(value)) if regression else Label(names[value], math.nan)
    if len(written := row.string(column, str(value))) > _LONGEST:
        raise row.error(f"'{column}' has {len(written):,} characters, and a label may have {_LONGEST:,}.")
    name = unicodedata.normalize("NFC", " ".join(written.split()))
    if value is None or name.lower() in ("", "nan"):
        raise fields.empty(column)

    digits = written = unicodedata.normalize("NFKC", name).replace("\N{MINUS SIGN}", "-")
    if regression is not False and (grouped := _WITH_THOUSANDS.fullmatch(digits)):
        digits = digits.replace(grouped["between"], "").replace(",", ".")
    elif regression is not False and _DECIMAL_COMMA.fullmatch(digits):
        if not row.decimal_comma:
            raise row.error(
                f"'{column}' is {name}. Write a number with a point, or if this names a class, {_IF_CLASSES}"
            )
        digits = digits.replace(",", ".")
    if isinstance(value, float) or _NUMBER.fullmatch(digits):
        if abs(number := float(digits)) > _LARGEST:
            raise row.error(f"'{column}' is {name:.60}, which is too large to train on.")
        if number.is_integer():
            digits = str(int(number)) if "e" in digits.lower() else re.sub(r"\.0*$", "", digits)
        return Label(digits, number, written if isinstance(value, str) else "")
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
    ways: dict[str, list[str]] = field(default_factory=dict)
    """The same, for the first that is written in each of `_WAYS`."""
    declared: list[str] | None = None
    """The classes in the order of their ids, if the table has them."""
    first_list: str | None = None
    first_repeat: str | None = None
    """The place of the first list, and of the first that has a number twice."""
    flags: int = 0
    """The length of every list, if each is a 0 or 1 for each class."""

    def add_list(self, labels: list[Label], where: str) -> None:
        is_alike = self.first_list is None or self.flags == len(labels)
        are_flags = len(labels) > 1 and all(label.name in FLAGS for label in labels)
        self.flags, self.first_list = len(labels) if is_alike and are_flags else 0, self.first_list or where
        numbers = [label.name for label in labels if not math.isnan(label.number) or label.name in FLAGS]
        if len(set(numbers)) < len(numbers):
            self.first_repeat = self.first_repeat or where

    def code_of(self, label: Label, where: str, regression: bool | None) -> int:
        """-1 for what cannot be a class, of which there may be as many as rows."""
        if math.isnan(label.number):
            self.first_word = self.first_word or [where, label.name]
        if label.has_fraction:
            self.first_fraction = self.first_fraction or [where, label.name]
        for way, pattern in _WAYS.items() if "." in label.written or "," in label.written else ():
            if way not in self.ways and pattern.fullmatch(label.written):
                self.ways[way] = [where, label.written]
        if regression or (label.has_fraction and regression is None):
            return -1
        entry = self.classes.setdefault(label.name, [len(self.classes), 0, where])
        entry[1] += 1
        return entry[0]

    def require_plain_numbers(self, regression: bool | None) -> None:
        """For labels that are to be predicted."""
        ways = self.ways
        if self.first_word:
            where, word = self.first_word
            raise UserError(
                f"{where}: the label is {word!r:.60}, among numbers to predict. Correct it, or if the "
                f"labels name classes, {_IF_CLASSES}"
            )
        if "a comma" in ways and (point := ways.get("a point before three digits")):
            raise UserError(
                f"{point[0]}: the label is {point[1]}, and others have a decimal comma, such as "
                f"{ways['a comma'][1]}. Write it without the point."
            )
        if regression is None and "one decimal" in ways and (zero := ways.get("a last zero")):
            raise UserError(
                f"{zero[0]}: labels such as {zero[1]} and {ways['one decimal'][1]} may be codes or amounts. "
                "Set task.regression to false for classes, or to true for numbers to predict."
            )


class Classes:
    """The classes of the training data. Spellings that differ only in case or a last period are one."""

    def __init__(self, seen: list[SeenLabels], regression: bool | None) -> None:
        spellings: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        for labels in seen:
            for name, (_, count, where) in labels.classes.items():
                spellings[name] += count
                self._first.setdefault(name, where)
        declared = next((labels.declared for labels in seen if labels.declared), [])
        is_declared = spellings.keys() <= set(declared)
        self._usual: dict[str, str] = {}
        for name in declared if is_declared else (name for name, _ in spellings.most_common()):
            self._usual.setdefault(_folded(name), name)
        self.names = declared if is_declared else in_order(set(self._usual.values()))
        self._ids = {name: label for label, name in enumerate(self.names)}

        rows: Counter[str] = Counter()
        for name, count in spellings.items():
            rows[self.spelt(name)] += count
        if len(rows) == 1:
            raise UserError(
                f"data.train: every row has the label {min(rows)!r}, so there is nothing to learn."
            )
        if regression is None and not is_declared:
            self._require_plain(rows)
        if regression is None and {"-1", "0"} <= rows.keys():
            log.warning(
                f"{self._first['-1']}: -1 is trained as a class, so the label 0 does not get the id 0. "
                "If it marks rows without a label, remove those."
            )
        if lone := [name for name, count in rows.items() if count == 1]:
            log.warning(
                f"{self._first[lone[0]]}: no other row has the label {lone[0]!r:.60}. "
                f"{len(lone):,} of the {len(rows):,} classes have one row."
            )

    def spelt(self, name: str) -> str:
        return name if name in self._ids else self._usual.get(_folded(name), name)

    def ids_of(self, seen: SeenLabels) -> list[int]:
        """For each code of some files, which may be held out."""
        for name, (_, _, where) in seen.classes.items():
            if self.spelt(name) not in self._ids:
                raise self.unknown(where, name)
        return [self._ids[self.spelt(name)] for name in seen.classes]

    def unknown(self, where: str, name: str) -> UserError:
        hint = did_you_mean(name, self.names) or " Correct it, or add rows of that class to data.train."
        return UserError(f"{where}: the label {name!r:.60} is in no row of the training data.{hint}")

    def counts(self, seen: SeenLabels, verb: str) -> dict[str, int]:
        """For people: how often each class occurs, if there are few."""
        counts: Counter[str] = Counter()
        for name, (_, count, _) in seen.classes.items():
            counts[self.spelt(name)] += count
        names = in_order(set(counts)) if len(counts) <= _FEW_CLASSES else []
        return {f"{verb} {name}": counts[name] for name in names}

    def _require_plain(self, rows: Counter[str]) -> None:
        """Refuses labels that are more likely something else than classes, until the recipe says."""
        numbers = [name for name in rows if _NUMBER.fullmatch(name)]
        words = [name for name in rows if not _NUMBER.fullmatch(name)]
        odd = list(filter(_NO_LABEL.fullmatch, rows))
        if len(numbers) > len(words):
            odd += [word for word in words if rows[word] == 1 or _NO_NUMBER.fullmatch(word)]
        if {"-1", "0", "2"} <= rows.keys() and "-2" not in rows:  # -1, 0 and 1 alone are a usual scale
            odd.append("-1")
        if odd:
            raise UserError(
                f"{self._first[odd[0]]}: the label {odd[0]!r:.60} looks like a missing or mistyped one. "
                f"Correct or remove such rows, or if it names a class, {_IF_CLASSES}"
            )
        if not words and len(rows) > _FEW_CLASSES and 2 * list(rows.values()).count(1) > len(rows):
            raise UserError(
                f"data.train: the labels are {len(rows):,} different whole numbers, most of them in one row. "
                "Set task.regression to true for amounts, or to false for classes."
            )


def _folded(name: str) -> str:
    name = unicodedata.normalize("NFKC", name).casefold()
    return name.removeprefix("+") if _NUMBER.fullmatch(name) else re.sub(r"(?<=\w)\.$", "", name)


def in_order(classes: set[str]) -> list[str]:
    """Numbers by their value, so that the labels 0 to 11 keep their ids."""
    with suppress(ValueError):
        return sorted(classes, key=lambda name: (float(name), name))
    return sorted(classes)
