"""Rows from .jsonl, .json, .csv, .tsv, .xlsx and .parquet files and from `datasets`."""

import io
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO

from shardtrain.data.preparing.commits import commit_of_dataset
from shardtrain.data.preparing.files import (
    COMPRESSIONS,
    JSON_SUFFIXES,
    HubDataset,
    Source,
    kind_of,
    unreadable,
)
from shardtrain.data.preparing.parts import WHOLE, Part, lines_in
from shardtrain.data.preparing.row import LONGEST_ROW, Columns, Row, lines_of, too_deep, too_long
from shardtrain.data.preparing.spreadsheets import delimited_rows, workbook_rows
from shardtrain.data.preparing.text_files import Reading, encoding_of, open_text
from shardtrain.errors import ShardtrainError, UserError
from shardtrain.extras import require
from shardtrain.hub import split_revision
from shardtrain.storage import path_or_file

SPREADSHEET_SUFFIXES = (".csv", ".tsv", ".xlsx")
ROW_SUFFIXES = (*JSON_SUFFIXES, *SPREADSHEET_SUFFIXES, ".parquet")

_BETWEEN_JSON_ROWS = re.compile(r"[\s,]*")
_PARQUET_ROWS_AT_ONCE = 256


def read_rows(
    source: Source,
    names: Collection[str],
    reading: Reading | None = None,
    part: Part = WHOLE,
    advice: str = "",
) -> Iterator[Row]:
    """The rows of `source`, with `names` spelt as they are here. A table has at least one of them.

    Only a dataset, or a file that `has_parts`, takes a `part`. Its lines are numbered from its own start.
    `advice` ends the refusal of a table that has none of the names.
    """
    columns, reading = Columns(names, advice), reading or Reading()
    if isinstance(source, HubDataset):
        return _hub_rows(source, columns, reading, part)
    match kind_of(source):
        case ".json":
            return _json_rows(source, columns, reading)
        case kind if kind in JSON_SUFFIXES:
            return _json_lines(source, columns, reading, part)
        case ".csv" | ".tsv":
            return delimited_rows(source, columns, reading)
        case ".xlsx":
            return workbook_rows(source, columns, reading)
        case ".parquet":
            return _parquet_rows(source, columns, reading, part)
    raise UserError(f"{source}: rows are read from files that end in {', '.join(ROW_SUFFIXES)}.")


def has_parts(path: Path) -> bool:
    """Whether a file of rows can be read from the middle."""
    return path.suffix.lower() not in COMPRESSIONS and kind_of(path) in {*JSON_SUFFIXES, ".parquet"} - {
        ".json"
    }


def _json_row(where: str, value: Any, columns: Columns) -> Row:
    if not isinstance(value, dict):
        raise UserError(f"{where}: a row must be a JSON object, {{...}}, not {json.dumps(value):.60}.")
    return Row(where, columns.respelt(value))


def _beyond_limits(where: str, error: Exception) -> UserError:
    if isinstance(error, RecursionError):
        return too_deep(where)
    return UserError(f"{where}: the row holds too long a number to be read. Correct or remove it.")


@contextmanager
def _open_part(path: Path, reading: Reading, part: Part) -> Iterator[TextIO]:
    """Only in UTF-8 can a line's start be found from anywhere. Of another file, the first part has all."""
    try:
        is_cut = part != WHOLE and (reading.encoding or _encoding(path, path.stat())).startswith("utf-8")
        lines = io.TextIOWrapper(io.BytesIO(lines_in(path, part) if is_cut else b""), "utf-8")
        with lines if is_cut or part.number else open_text(path, reading) as file:
            yield file
    except UnicodeError:
        raise UserError(f"{path}: this is not UTF-8 text.") from None
    except OSError as error:
        raise unreadable(error, path) from error


@lru_cache(maxsize=1)
def _encoding(path: Path, version: object) -> str:
    return encoding_of(path)


def _json_lines(path: Path, columns: Columns, reading: Reading, part: Part) -> Iterator[Row]:
    with _open_part(path, reading, part) as file:
        for number, line in enumerate(lines_of(path, file), 1):
            reading.advance(len(line))
            # Files that were joined with `cat` have a byte order mark at each seam.
            if not (line := line.lstrip("\ufeff").rstrip()):
                continue
            try:
                yield _json_row(f"{path}:{number}", json.loads(line), columns)
            except json.JSONDecodeError as error:
                raise UserError(
                    f"{path}:{number}: not valid JSON ({error.msg}, column {error.colno}). "
                    "Each line must hold one whole object; an array belongs in a .json file."
                ) from None
            except (RecursionError, ValueError) as error:
                raise _beyond_limits(f"{path}:{number}", error) from None


def _json_rows(path: Path, columns: Columns, reading: Reading) -> Iterator[Row]:
    """An array of objects, or just objects. They are decoded one by one, to know the line of each."""
    with open_text(path, reading) as file:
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
        if position - gap.end() > LONGEST_ROW:
            raise too_long(f"{path}:{line}")
        reading.advance(position - gap.start())
        yield _json_row(f"{path}:{line}", value, columns)


def _parquet_rows(path: Path, columns: Columns, reading: Reading, part: Part) -> Iterator[Row]:
    arrow, parquet = require("pyarrow", "hf"), require("pyarrow.parquet", "hf")
    try:
        with path_or_file(path) as source, parquet.ParquetFile(source, pre_buffer=False) as file:
            wanted, unread = _columns_of(str(path), file.schema_arrow.names, columns)
            bytes_per_row = path.stat().st_size // max(1, file.metadata.num_rows)
            described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            names = _class_names(columns.respelt(described.get("info", {}).get("features") or {}))
            span = part.share(file.metadata.num_rows)
            for number, fields in enumerate(_rows_in(file, wanted, span), span.start + 1):
                reading.advance(bytes_per_row)
                yield _table_row(f"{path}, row {number}", columns.respelt(fields), unread, names)
    except (arrow.ArrowException, OSError) as error:
        raise UserError(f"{path}: cannot be read as Parquet: {error}") from error


def _rows_in(file: Any, columns: list[str], span: range) -> Iterator[dict[str, Any]]:
    """Of a Parquet file. Only the row groups that hold them are read."""
    end = 0
    for group in range(file.num_row_groups):
        first, end = end, end + file.metadata.row_group(group).num_rows
        if end <= span.start or first >= span.stop:
            continue
        for batch in file.iter_batches(_PARQUET_ROWS_AT_ONCE, [group], columns):
            yield from batch[max(0, span.start - first) : span.stop - first].to_pylist()
            if (first := first + len(batch)) >= span.stop:
                return


def hub_shards(source: HubDataset) -> int:
    """Into how many parts it can be cut."""
    with _hub_dataset(source) as dataset:
        return dataset.num_shards


def _hub_rows(source: HubDataset, columns: Columns, reading: Reading, part: Part) -> Iterator[Row]:
    where = f"hf:{source.name}" + f", shard {part.number + 1}" * (part != WHOLE)
    with _hub_dataset(source) as dataset:
        dataset = dataset if part == WHOLE else dataset.shard(part.of, part.number, contiguous=True)
        unread: tuple[str, ...] = ()
        if dataset.column_names:  # leaves out images and audio, which would be decoded
            wanted, unread = _columns_of(where, dataset.column_names, columns)
            dataset = dataset.select_columns(wanted)
        if dataset.features:  # an image stays its bytes or its path, and a URL is not fetched
            dataset = dataset.decode(False)
        names = _class_names(columns.respelt(dataset.features.to_dict()) if dataset.features else {})
        for number, fields in enumerate(dataset, 1):
            reading.advance(len(str(fields)))
            yield _table_row(f"{where}, row {number}", columns.respelt(fields), unread, names)


@contextmanager
def _hub_dataset(source: HubDataset) -> Iterator[Any]:
    """As a stream, at the commit that it was first opened at."""
    datasets, where = require("datasets", "hf"), f"hf:{source.name}"
    name, _, choice = source.name.partition(":")
    name, revision = split_revision(name)
    subset, _, split = choice.rpartition(":")
    if not source.commits and (commit := commit_of_dataset(name, revision)):
        source.commits.append(commit)
    try:
        revision = source.commits[-1] if source.commits else revision
        splits = datasets.load_dataset(name, subset or None, revision=revision, streaming=True)
        wanted = [split] if split else ["validation", "test"] if source.held_out else ["train"]
        dataset = next((splits[split] for split in wanted if split in splits), None)
        if dataset is None:
            raise UserError(
                f"{where}: has no split '{wanted[0]}'. Write hf:ID:SPLIT with one of: {', '.join(splits)}."
            )
        yield dataset
    except ShardtrainError:
        raise
    except Exception as error:  # `datasets` passes on those of every library that it reads through
        raise UserError(f"{where}: `datasets` cannot load it: {type(error).__name__}: {error}") from error


def _table_row(
    where: str, fields: dict[str, Any], unread: tuple[str, ...], names: dict[str, list[str]]
) -> Row:
    return Row(where, {name: _as_written(value) for name, value in fields.items()}, unread, names)


def _class_names(features: dict[str, Any]) -> dict[str, list[str]]:
    # A list of labels is `[label]`, or a mapping with it as its `feature`.
    items = {
        column: each[0] if isinstance(each, list) else each.get("feature", each)
        for column, each in features.items()
        if isinstance(each, list | dict)
    }
    return {
        column: feature["names"]
        for column, feature in items.items()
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


def _columns_of(where: str, present: list[str], columns: Columns) -> tuple[list[str], tuple[str, ...]]:
    """The table's columns to read, and its others."""
    if found := [name for name in present if columns.spelt(name) in columns]:
        return found, tuple(name for name in present if name not in found)
    raise columns.missing(where, f"it has {', '.join(present)}")
