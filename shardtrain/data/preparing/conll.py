"""Rows from CoNLL files: a word and its tags on each line, and an empty line after each sentence."""

import re
from collections.abc import Iterator
from itertools import chain, groupby, islice
from pathlib import Path

from shardtrain.data.preparing.files import kind_of
from shardtrain.data.preparing.row import LONGEST_ROW, Row, lines_of, too_long
from shardtrain.data.preparing.text_files import Reading, open_text
from shardtrain.errors import UserError

CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".txt")

_SPACES = re.compile(" +")  # other white space can be part of a word
_QUOTED = re.compile(r'"([^"]|"")*+"')
_HEADINGS = ("token", "tokens", "word", "words", "form")
_TAG_HEADING = re.compile("tag|label|^ner|^pos")
_NO_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's ids of a contraction, and of an empty node
_CONLLU_COLUMNS, _UPOS = 10, 4
_MOST_TITLE_LINES = 30


def conll_rows(path: Path, tag_column: int | None, reading: Reading) -> Iterator[Row]:
    """Each sentence's `tokens` and `tags`. The tags are in the last column, or in CoNLL-U's for UPOS.

    A header that names the two columns decides.
    """
    width = None
    for is_gap, lines in groupby(_lines(path, reading), lambda line: not line[1]):
        if is_gap:
            continue
        words, tags, size, first = list[str](), list[str](), 0, None
        for number, cells in lines:
            if cells[0].startswith("#") and not words and _is_comment(cells, width):
                continue
            if width is None:
                width, is_numbered = len(cells), _is_numbered(path, cells)
                word, column = (
                    1 + is_numbered,
                    _tag_column(f"{path}:{number}", width, is_numbered, tag_column),
                )
                if not is_numbered and (header := _named_columns(cells)):
                    word, column = header[0], tag_column or header[1]
                    reading.notes.add("skipped, since it is a header.", f"{path}:{number}")
                    continue
            if len(cells) != width:
                raise UserError(
                    f"{path}:{number}: the line has {len(cells)} of the file's {width} columns. Give each "
                    "word its tags, with tabs between them if a word has a space."
                )
            if (size := size + sum(map(len, cells))) > LONGEST_ROW:
                raise too_long(f"{path}:{first or number}")
            if not (is_numbered and _NO_WORD.fullmatch(cells[0])):
                first = first or number
                words.append(cells[word - 1])
                tags.append(cells[column - 1])
        if words:
            yield Row(f"{path}:{first}", {"tokens": words, "tags": tags})


def _lines(path: Path, reading: Reading) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and cells. One that parts two sentences has none."""
    with open_text(path, reading) as file:
        lines = enumerate(lines_of(path, file), 1)
        top = list(islice(lines, _MOST_TITLE_LINES * (kind_of(path) == ".tsv")))
        first_with_tabs = next((number for number, line in top if "\t" in line.strip()), 0)
        for number, line in chain(top, lines):
            reading.advance(len(line))
            line = line.lstrip("\ufeff").rstrip()
            if number < first_with_tabs and line and not line.startswith(("#", "-DOCSTART-")):
                reading.notes.add("skipped, since it stands above the columns.", f"{path}:{number}")
                continue
            cells = _between_tabs(line) if "\t" in line else _SPACES.split(line.lstrip(" "))
            is_gap = not line or line.startswith("-DOCSTART-")
            yield number, [] if is_gap else [cell.strip(" ") for cell in cells]


def _between_tabs(line: str) -> list[str]:
    """A spreadsheet puts quotes around every cell, or around those that hold one."""
    cells = line.split("\t")
    are_all = all(map(_QUOTED.fullmatch, cells))
    return [
        cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) and (are_all or '"' in cell[1:-1]) else cell
        for cell in cells
    ]


def _is_comment(cells: list[str], width: int | None) -> bool:
    """For a line before a sentence, whose first word may as well be a hashtag."""
    if cells[0] == "#":
        return len(cells) != width or "=" in cells
    return cells[0].startswith("# ") or len(cells) == 1


def _named_columns(cells: list[str]) -> tuple[int, int] | None:
    """The numbers of the words' column and the tags', if a file's first line is a header."""
    names = list(enumerate(map(str.lower, cells), 1))
    words = [number for number, name in names if name in _HEADINGS]
    tags = [number for number, name in names if _TAG_HEADING.search(name)]
    return (words[0], tags[-1]) if words and tags else None


def _is_numbered(path: Path, cells: list[str]) -> bool:
    """Whether the first column counts a sentence's words, by a file's first line."""
    return len(cells) > 2 and (kind_of(path) == ".conllu" or bool(re.fullmatch(r"1|1-\d+", cells[0])))


def _tag_column(where: str, width: int, is_numbered: bool, given: int | None) -> int:
    first = 3 if is_numbered else 2
    if width < first:
        raise UserError(
            f"{where}: a line of a CoNLL file has a word and its tag, with a space or a tab between."
        )
    if given is None and is_numbered and width == _CONLLU_COLUMNS:
        return _UPOS
    if given is None and (width == first or not is_numbered):
        return width
    if given is None or not first <= given <= width:  # files that count their words have no custom
        raise UserError(
            f"{where}: give the tags' column in data.tags_field, as a number from {first} to {width}."
        )
    return given
