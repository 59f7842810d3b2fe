"""Rows from .jsonl, .json, .csv, .tsv and .parquet files and from `datasets`, each with where it stands."""

import csv
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, TextIO

from shardtrain.data.preparing.files import HubDataset, Selection, Source, bytes_to_read, kind_of
from shardtrain.data.preparing.progress import Advance, progress
from shardtrain.data.preparing.text_files import open_text
from shardtrain.errors import ShardtrainError, UserError
from shardtrain.extras import require

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".ldjson")
ROW_SUFFIXES = (*JSON_LINES_SUFFIXES, ".json", ".csv", ".tsv", ".parquet")

_BETWEEN_JSON_ROWS = re.compile(r"[\s,]*")
_PRINTED_LIST = re.compile(r"""\[\s*(['"].*['"]|\{.*\}|\d[\d\s,.]*)\s*\]""", re.DOTALL)
_COLUMNS_NAMED = 4
_FIELDS_NAMED = 12
_PARQUET_ROWS_AT_ONCE = 256


class Row(NamedTuple):
    where: str
    fields: dict[str, Any]
    unread: tuple[str, ...] = ()
    """The columns of its table that were left out."""
    class_names: Mapping[str, list[str]] = MappingProxyType({})
    """For each of its table's columns that `datasets` calls a ClassLabel, the names of the ids."""

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.where}: {problem}")

    def string(self, name: str, value: Any) -> str:
        """`value`, if it is text that can be encoded."""
        if not isinstance(value, str):
            raise self.error(f"'{name}' must be text, not {json.dumps(value, default=str):.60}.")
        try:
            value.encode()
        except UnicodeEncodeError as error:
            half = ascii(value[error.start])
            raise self.error(f"'{name}' holds {half}, which is half of a character. Remove it.") from None
        return value


def is_printed_list(text: str) -> bool:
    """As pandas and `datasets` write a list into a cell of a .csv file."""
    return bool(_PRINTED_LIST.fullmatch(text.strip()))


def read_rows(source: Source, columns: Collection[str], advance: Advance) -> Iterator[Row]:
    """The rows of `source`. A table has at least one of `columns`, the usual ones first."""
    if isinstance(source, HubDataset):
        return _hub_rows(source, columns, advance)
    match kind_of(source):
        case kind if kind in JSON_LINES_SUFFIXES:
            return _json_lines(source, advance)
        case ".json":
            return _json_rows(source, advance)
        case ".csv" | ".tsv":
            return _csv_rows(source, columns, advance)
        case ".parquet":
            return _parquet_rows(source, columns, advance)
    raise UserError(f"{source}: rows are read from files that end in {', '.join(ROW_SUFFIXES)}.")


@contextmanager
def rows_to_tokenize(selection: Selection, columns: Collection[str]) -> Iterator[Iterator[Row]]:
    """The rows of all its sources, with a display of how many have been read."""
    with progress(f"Tokenizing {selection.key}", bytes_to_read(selection.sources)) as advance:
        yield (row for source in selection.sources for row in read_rows(source, columns, advance))


def some_fields(names: Sequence[str]) -> str:
    """For a message. A table may have thousands."""
    more = f" and {len(names) - _FIELDS_NAMED:,} more" if len(names) > _FIELDS_NAMED else ""
    return ", ".join(names[:_FIELDS_NAMED]) + more


def _json_row(where: str, value: Any) -> Row:
    if not isinstance(value, dict):
        raise UserError(f"{where}: a row must be a JSON object, {{...}}, not {json.dumps(value):.60}.")
    return Row(where, value)


def _beyond_limits(where: str, error: Exception) -> UserError:
    problem = "is nested too deeply" if isinstance(error, RecursionError) else "holds too long a number"
    return UserError(f"{where}: the row {problem} to be read. Correct or remove it.")


def _json_lines(path: Path, advance: Advance) -> Iterator[Row]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            advance(len(line))
            # Files that were joined with `cat` have a byte order mark at each seam.
            if not (line := line.lstrip("\ufeff").rstrip()):
                continue
            try:
                yield _json_row(f"{path}:{number}", json.loads(line))
            except json.JSONDecodeError as error:
                raise UserError(
                    f"{path}:{number}: not valid JSON ({error.msg}, column {error.colno}). "
                    "Each line must hold one whole object; an array belongs in a .json file."
                ) from None
            except (RecursionError, ValueError) as error:
                raise _beyond_limits(f"{path}:{number}", error) from None


def _json_rows(path: Path, advance: Advance) -> Iterator[Row]:
    """An array of objects, or just objects. They are decoded one by one, to know the line of each."""
    with open_text(path) as file:
        text = file.read().rstrip()
    in_array = text.lstrip().startswith("[")
    position, end = (text.index("[") + 1, len(text) - 1) if in_array else (0, len(text))
    if in_array and not text.endswith("]"):
        last_line = text.count("\n") + 1
        raise UserError(f"{path}:{last_line}: not valid JSON (the file must end with the array's ']').")
    decoder, line, counted = json.JSONDecoder(), 1, 0
    while (gap := _BETWEEN_JSON_ROWS.match(text, position)) and gap.end() < end:
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, position = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}:{error.lineno}: not valid JSON ({error.msg}, column {error.colno})."
            ) from None
        except (RecursionError, ValueError) as error:
            raise _beyond_limits(f"{path}:{line}", error) from None
        advance(position - gap.start())
        yield _json_row(f"{path}:{line}", value)


def _csv_rows(path: Path, columns: Collection[str], advance: Advance) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)  # a cell may hold a book
    with open_text(path) as file:
        header_line, header, delimiter = _csv_header(path, file, columns)
        reader = csv.reader(file, delimiter=delimiter, strict=True)
        line = header_line + 1
        try:
            for cells in reader:
                where, line = f"{path}:{line}", header_line + reader.line_num + 1
                advance(sum(map(len, cells)) + len(cells))
                if any(cells[len(header) :]):
                    raise UserError(
                        f"{where}: {len(cells)} cells under a header of {len(header)}. "
                        f"Put double quotes around text that contains {delimiter!r}."
                    )
                if any(cell.strip() for cell in cells):
                    yield Row(where, dict(zip(header, cells, strict=False)))
        except csv.Error as error:
            raise UserError(
                f"{path}:{line}: not valid CSV ({error}). Close each quote, and double those inside it."
            ) from None


def _csv_header(path: Path, file: TextIO, columns: Collection[str]) -> tuple[int, list[str], str]:
    """The header's line, names and delimiter: whichever makes one of `columns` appear."""
    spelling = {column.casefold(): column for column in columns}
    delimiters = "\t,;|" if kind_of(path) == ".tsv" else ",;\t|"
    for number, line in enumerate(file, 1):
        if not line.strip(f' \n"{delimiters}') or re.fullmatch(r"sep=.\s*", line):
            continue
        for delimiter in delimiters:
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter))]
            header = [name if name in columns else spelling.get(name.casefold(), name) for name in names]
            if twice := [column for column in columns if header.count(column) > 1]:
                raise UserError(f"{path}:{number}: two columns are named '{twice[0]}'. Rename one.")
            if any(name in columns for name in header):
                return number, header, delimiter
        raise _no_column(
            f"{path}:{number}", columns, f"the first row, which must be the header, is {line.strip()!r:.200}"
        )
    return 0, [], ","


def _parquet_rows(path: Path, columns: Collection[str], advance: Advance) -> Iterator[Row]:
    arrow, parquet = require("pyarrow", "hf"), require("pyarrow.parquet", "hf")
    try:
        with parquet.ParquetFile(path, pre_buffer=False) as file:
            wanted, unread = _columns_of(str(path), file.schema_arrow.names, columns)
            bytes_per_row = path.stat().st_size // max(1, file.metadata.num_rows)
            described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            names = _class_names(described.get("info", {}).get("features") or {})
            batches = file.iter_batches(_PARQUET_ROWS_AT_ONCE, columns=wanted)
            for number, fields in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                advance(bytes_per_row)
                yield _table_row(f"{path}, row {number}", fields, unread, names)
    except (arrow.ArrowException, OSError) as error:
        raise UserError(f"{path}: cannot be read as Parquet: {error}") from error


def _hub_rows(source: HubDataset, columns: Collection[str], advance: Advance) -> Iterator[Row]:
    datasets, where = require("datasets", "hf"), f"hf:{source.name}"
    name, _, choice = source.name.partition(":")
    subset, _, split = choice.rpartition(":")
    try:
        splits = datasets.load_dataset(name, subset or None, streaming=True)
        wanted = [split] if split else ["validation", "test"] if source.held_out else ["train"]
        dataset = next((splits[split] for split in wanted if split in splits), None)
        if dataset is None:
            raise UserError(
                f"{where}: has no split '{wanted[0]}'. Write hf:ID:SPLIT with one of: {', '.join(splits)}."
            )
        unread: tuple[str, ...] = ()
        if dataset.column_names:  # leaves out images and audio, which would be decoded
            wanted, unread = _columns_of(where, dataset.column_names, columns)
            dataset = dataset.select_columns(wanted)
        names = _class_names(dataset.features.to_dict() if dataset.features else {})
        for number, fields in enumerate(dataset, 1):
            advance(len(str(fields)))
            yield _table_row(f"{where}, row {number}", fields, unread, names)
    except ShardtrainError:
        raise
    except Exception as error:  # `datasets` passes on those of every library that it reads through
        raise UserError(f"{where}: `datasets` cannot load it: {type(error).__name__}: {error}") from error


def _table_row(
    where: str, fields: dict[str, Any], unread: tuple[str, ...], names: dict[str, list[str]]
) -> Row:
    return Row(where, {name: _as_written(value) for name, value in fields.items()}, unread, names)


def _class_names(features: dict[str, Any]) -> dict[str, list[str]]:
    return {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
    }


def _as_written(value: Any) -> Any:
    """Arrow gives an object the keys of all rows' objects, null where it had none, and a map as pairs."""
    if isinstance(value, list):
        if not (value and isinstance(value[0], tuple)):
            return [_as_written(item) for item in value]
        value = dict(value)
    if isinstance(value, dict):
        return {key: _as_written(item) for key, item in value.items() if item is not None}
    return value


def _columns_of(
    where: str, present: list[str], columns: Collection[str]
) -> tuple[list[str], tuple[str, ...]]:
    """The table's columns to read, and its others."""
    if found := [name for name in present if name in columns or name.strip().lower() in columns]:
        return found, tuple(name for name in present if name not in found)
    raise _no_column(where, columns, f"it has {', '.join(present)}")


def _no_column(where: str, columns: Collection[str], found: str) -> UserError:
    advice = " Name the right one in data.text_field." if len(columns) == 1 else ""
    names = " or ".join(map(repr, islice(columns, _COLUMNS_NAMED)))
    return UserError(f"{where}: no column is named {names}; {found}.{advice}")
