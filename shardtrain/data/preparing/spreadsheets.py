"""Rows from .csv, .tsv and .xlsx files, as people and spreadsheets save them."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

from shardtrain.data.preparing.files import kind_of
from shardtrain.data.preparing.row import LONGEST_ROW, Columns, Row, lines_of, too_long
from shardtrain.data.preparing.text_files import Reading, open_text
from shardtrain.errors import UserError
from shardtrain.storage import path_or_file

Record = tuple[str, list[str]]  # where it stands, and its cells

_HEADER_WITHIN = 30  # lines
_LONGEST_HEADER = 1 << 20
_SEPARATOR_LINE = re.compile(r"sep=.?")  # Excel's
_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|totale|sum|summe|gesamt)\W*", re.IGNORECASE)
_AMOUNT = re.compile(r"[^\w]*+\d[\d\W]*+")
_CODE_FENCE = re.compile(r"```\w*")
_QUOTED_FOR_ITS_QUOTES = re.compile(r'"[^"]*+(""[^"]*+)++"')


def delimited_rows(path: Path, columns: Columns, reading: Reading) -> Iterator[Row]:
    csv.field_size_limit(LONGEST_ROW)
    with open_text(path, reading) as file:
        lines, head = lines_of(path, file), []
        for line in islice(lines, _HEADER_WITHIN):
            head.append(line)
            if len(line) > _LONGEST_HEADER:
                break
        short = list(takewhile(lambda line: len(line) <= _LONGEST_HEADER, head))
        cells = {
            delimiter: [
                next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in short
            ]
            for delimiter in ("\t,;|" if kind_of(path) == ".tsv" else ",;\t|")
        }
        headers = {delimiter: _find_header(rows, columns) for delimiter, rows in cells.items()}
        delimiter = max(headers, key=lambda delimiter: (headers[delimiter][0], -headers[delimiter][1]))
        known, start = headers[delimiter]
        if not known:
            for number, line in enumerate(head, 1):
                if line.strip(' \n",;\t|') and not _SEPARATOR_LINE.fullmatch(line.strip()):
                    raise columns.missing(f"{path}:{number}", f"the first row is {line.strip()!r:.200}")
            return

        body, header = chain(head[start + 1 :], lines), cells[delimiter][start]
        if (
            delimiter == "\t"
            and '"' not in head[start]
            and _quotes_are_text(path, reading, start, len(header))
        ):
            records = _unquoted_records(path, body, start + 2)
        else:
            records = _quoted_records(path, body, start + 2, delimiter, f"{delimiter} " in head[start])
        top = [(f"{path}:{number}", row) for number, row in enumerate(cells[delimiter][: start + 1], 1)]
        yield from _rows(top, records, columns, reading, delimiter)


def workbook_rows(path: Path, columns: Columns, reading: Reading) -> Iterator[Row]:
    import python_calamine

    try:
        with path_or_file(path) as source, python_calamine.CalamineWorkbook.from_object(source) as book:
            sheets = {
                sheet.name: book.get_sheet_by_name(sheet.name, load_merged_cells=False).to_python(
                    skip_empty_area=False
                )
                for sheet in book.sheets_metadata
                if sheet.visible == python_calamine.SheetVisibleEnum.Visible
                and sheet.typ == python_calamine.SheetTypeEnum.WorkSheet
            }
    except (python_calamine.CalamineError, OSError) as error:
        raise UserError(f"{path}: cannot be read as an Excel workbook: {error}") from error
    if not (sheets := {name: rows for name, rows in sheets.items() if rows}):
        return
    heads = {
        name: [list(map(_as_shown, row)) for row in rows[:_HEADER_WITHIN]] for name, rows in sheets.items()
    }
    headers = {name: _find_header(head, columns) for name, head in heads.items()}
    most = max(known for known, _ in headers.values())
    name, *others = (name for name, (known, _) in headers.items() if known == most)
    if not most:
        first = next(filter(any, heads[name]), [])
        raise columns.missing(str(path), f"the first row of {name!r} is {', '.join(first)!r:.200}")
    if others:
        raise UserError(
            f"{path}: the sheets {name!r} and {others[0]!r} both hold rows. Save each as a file of its own."
        )
    records = ((f"{path}, row {n}", list(map(_as_shown, row))) for n, row in enumerate(sheets[name], 1))
    yield from _rows(list(islice(records, headers[name][1] + 1)), records, columns, reading, delimiter=None)


def _as_shown(cell: Any) -> str:
    """Excel keeps every number as a float, of which it shows 15 digits."""
    return f"{cell:.15g}" if isinstance(cell, float) else str(cell)


def _find_header(rows: Iterable[Sequence[str]], columns: Columns) -> tuple[int, int]:
    """The first row that names two of `columns`, or else one: that number, and the row's index."""
    known = [min(2, sum(columns.spelt(cell) in columns for cell in row)) for row in rows] or [0]
    return max(known), known.index(max(known))


def _quoted_records(
    path: Path, lines: Iterator[str], number: int, delimiter: str, spaced: bool
) -> Iterator[Record]:
    """A cell's first space is its text, unless the header is `spaced` too, or a quote follows the space."""
    spaced_quote = re.compile(rf'(^|{re.escape(delimiter)}) ++"(?!")')
    for line in lines:
        if not spaced and '"' not in line:
            yield f"{path}:{number}", line.removesuffix("\n").split(delimiter)
            number += 1
            continue
        skips = spaced or bool(spaced_quote.search(line))
        reader = csv.reader(chain([line], lines), delimiter=delimiter, skipinitialspace=skips, strict=True)
        try:
            yield f"{path}:{number}", next(reader)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(f"{path}:{number}") from None
            raise UserError(
                f"{path}:{number}: not valid CSV ({error}). Close each quote, and double those inside it."
            ) from None
        number += reader.line_num


def _quotes_are_text(path: Path, reading: Reading, header: int, width: int) -> bool:
    """Spreadsheets quote cells between tabs, and most scripts do not.

    A script wrote this file if its quotes do not pair up, or would join lines that are all whole rows.
    """
    short_lines = 0

    def counted(lines: Iterable[str]) -> Iterator[str]:
        nonlocal short_lines
        for line in lines:
            short_lines += line.count("\t") < width - 1 and bool(line.strip())
            yield line

    with open_text(path, Reading(reading.encoding)) as file:
        body = counted(islice(lines_of(path, file), header + 1, None))
        reader = csv.reader(body, delimiter="\t", strict=True)
        try:
            records = sum(1 for _ in reader)
        except csv.Error:
            return True
    return records < reader.line_num and width > 1 and not short_lines


def _unquoted_records(path: Path, lines: Iterable[str], first: int) -> Iterator[Record]:
    for number, line in enumerate(lines, first):
        cells = line.removesuffix("\n").split("\t")
        plain = [c[1:-1].replace('""', '"') if _QUOTED_FOR_ITS_QUOTES.fullmatch(c) else c for c in cells]
        yield f"{path}:{number}", plain


def _rows(
    top: list[Record], records: Iterable[Record], columns: Columns, reading: Reading, delimiter: str | None
) -> Iterator[Row]:
    """`top` ends with the header."""
    *titles, (where, cells) = top
    for title, words in titles:
        if (text := "".join(words).strip()) and not _SEPARATOR_LINE.fullmatch(text):
            reading.notes.add("skipped, since it stands above the header.", title)
    header = list(map(columns.spelt, cells))
    if twice := [name for name in header if name in columns and header.count(name) > 1]:
        raise UserError(f"{where}: two columns are named '{twice[0]}'. Rename one.")

    names, last = sorted(filter(None, header)), None
    for where, cells in records:
        reading.advance(size := sum(map(len, cells)) + len(cells))
        if size > LONGEST_ROW:
            raise too_long(where)
        if not (filled := [cell for cell in cells if cell.strip()]):
            continue
        if len(filled) == len(names) and sorted(map(columns.spelt, filled)) == names:
            reading.notes.add("skipped, since it repeats the header.", where)
            header = list(map(columns.spelt, cells))  # of a file that was joined on, maybe in another order
            continue
        if last:
            yield last[0]
        if len(header) == 1 and len(filled) > 1 and delimiter:  # its writer may have had another delimiter
            reading.notes.add(f"{delimiter!r} is read as text, since the header has one column.", where)
            cells = filled = [delimiter.join(cells)]
        if "".join(cells[len(header) :]).strip():
            raise UserError(
                f"{where}: {len(cells)} cells under a header of {len(header)}. "
                f"Put double quotes around text that contains {delimiter!r}."
            )
        last = Row(where, dict(zip(header, cells, strict=False)), decimal_comma=delimiter == ";"), filled
    if last and (footer := _footer(last[1])):
        reading.notes.add(f"skipped, since it is {footer}.", last[0].where)
    elif last:
        yield last[0]


def _footer(filled: list[str]) -> str | None:
    """What a table's last row is, if it is no data."""
    first, *rest = (cell.strip() for cell in filled)
    if not rest:
        return "the end of a code block" if _CODE_FENCE.fullmatch(first) else None
    return "a row of totals" if _TOTAL.fullmatch(first) and all(map(_AMOUNT.fullmatch, rest)) else None
