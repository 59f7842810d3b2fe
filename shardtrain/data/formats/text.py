"""The `text` format: documents, tokenized once into one run of tokens."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardtrain.data.formats.base import Split
from shardtrain.data.formats.documents import KEYS, STARTS, Documents, without_held_out_copies
from shardtrain.data.formats.findings import warn_of_findings
from shardtrain.data.formats.windows import WindowFormat
from shardtrain.data.preparing.cache import CacheEntry, Writer, cached, find
from shardtrain.data.preparing.files import Selection, Source, bytes_to_read, kind_of, signature
from shardtrain.data.preparing.progress import progress
from shardtrain.data.preparing.row import some_fields
from shardtrain.data.preparing.rows import ROW_SUFFIXES, SPREADSHEET_SUFFIXES, read_rows
from shardtrain.data.preparing.text_files import Reading, open_text
from shardtrain.data.samples import Corpus
from shardtrain.errors import UserError

# Raise it whenever a file would give other tokens, so that no older entry is taken for it.
_REVISION = 2
_PIECE_CHARACTERS = 1 << 15
_BATCH_CHARACTERS = 1 << 20  # a tokenizer spreads the pieces of a batch over its threads
# Tokenizers do not merge across the start of a word, so a text that is cut there gives the same tokens.
_UP_TO_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)


class _Piece(NamedTuple):
    text: str
    starts_document: bool


class TextFormat(WindowFormat):
    suffixes = (".txt", *ROW_SUFFIXES)
    tokenizes = True

    def open(self, selection: Selection) -> Corpus:
        config = self.config
        inputs = [signature(selection.sources), self.tokenizer.identity(), config.text_field]
        current = [*inputs, config.add_bos, config.encoding, _REVISION]
        entry = self._first_revision(selection, inputs) or cached(
            config, "text", current, partial(self._build, selection)
        )
        facts = entry.facts
        warn_of_findings(selection.key, facts)
        windows = Documents(entry.arrays, self.seq_len, selection.key)
        counts = {"documents": facts["documents"]} if "documents" in facts else {}
        return Corpus(
            windows, entry.digest, facts["vocab_size"], facts["largest_token"], counts | windows.counts
        )

    def hold_out(self, corpora: list[Corpus], fraction: float) -> list[Split]:
        splits = super().hold_out(corpora, fraction)
        return without_held_out_copies(corpora, splits, self.config) if self.config.group_copies else splits

    def _first_revision(self, selection: Selection, inputs: list[Any]) -> CacheEntry | None:
        """The entry that an earlier release built, if it holds what this one would."""
        config, kinds = self.config, set(map(kind_of, selection.paths))
        inputs = inputs + ["with BOS"] * bool(config.add_bos)
        inputs += ["as rows"] * bool(kinds & {".jsonlines", ".ldjson"})
        needs_keys = config.eval_fraction and config.group_copies
        if needs_keys or config.encoding or kinds.intersection(SPREADSHEET_SUFFIXES):
            return None
        if (entry := find(config, "text", inputs)) is None:
            return None
        if "documents" in entry.facts:
            return None if config.add_bos is None and entry.facts["expects_bos"] else entry
        for path in filter(
            _is_plain, selection.paths
        ):  # the release before that took any file for UTF-8 text
            next(_pieces_of_file(path, config.text_field, Reading()), None)
            with open_text(path) as file:
                if file.encoding != "utf-8-sig":
                    return None
        return None if config.add_bos is None and self.tokenizer.adds_bos else entry

    def _build(self, selection: Selection, writer: Writer) -> dict[str, Any]:
        tokenizer, field = self.tokenizer, self.config.text_field
        bos, between = self._before_documents()
        largest, documents, written, content = 0, 0, 0, hashlib.blake2b(digest_size=8)
        with progress(f"Tokenizing {selection.key}", bytes_to_read(selection.sources)) as advance:
            reading = Reading(self.config.encoding, advance)
            pieces = (piece for source in selection.sources for piece in _pieces(source, field, reading))
            for batch in _batches(pieces):
                runs, starts, keys = [], [], []
                for piece, ids in zip(batch, tokenizer.encode([piece.text for piece in batch]), strict=True):
                    if piece.starts_document:
                        keys += [content.digest()] if documents else []
                        starts.append(written)
                        has_own_bos = bos and np.array_equal(ids[:1], bos[0])
                        ids = np.concatenate(
                            [*(between if documents else bos), ids[1:] if has_own_bos else ids]
                        )
                        documents, content = documents + 1, hashlib.blake2b(digest_size=8)
                    content.update(piece.text.encode())
                    runs.append(ids)
                    written += len(ids)
                tokens = np.concatenate(runs)
                writer.append("tokens", tokens)
                writer.append(STARTS, np.array(starts, np.int64))
                writer.append(KEYS, np.frombuffer(b"".join(keys), np.int64))
                largest = int(tokens.max(initial=largest))
        writer.append(KEYS, np.frombuffer(content.digest(), np.int64))
        return {
            "vocab_size": tokenizer.vocab_size,
            "largest_token": largest,
            "documents": documents,
            "notes": reading.notes,
        }

    def _before_documents(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The tokens that go before the first document, and before each later one."""
        separator = self.tokenizer.separator
        if not (self.tokenizer.adds_bos if self.config.add_bos is None else self.config.add_bos):
            return [], [separator]
        if (bos_id := self.tokenizer.token_id(self.tokenizer.bos_token)) is None:
            raise UserError("data.add_bos: the tokenizer has no BOS token. Remove this key.")
        bos = np.array([bos_id], separator.dtype)
        return [bos], [bos] if np.array_equal(bos, separator) else [separator, bos]


def _is_plain(path: Path) -> bool:
    return kind_of(path) not in ROW_SUFFIXES


def _pieces(source: Source, field: str, reading: Reading) -> Iterator[_Piece]:
    if isinstance(source, Path) and _is_plain(source):
        yield from _pieces_of_file(source, field, reading)
        return
    for row in read_rows(source, [field], reading):
        if field not in row.fields:
            raise row.error(
                f"the row has no '{field}', only: {some_fields(row.fields)}. "
                "data.text_field names the field that holds the text."
            )
        if len(text := row.string(field, row.fields[field])) > _BATCH_CHARACTERS:
            yield from _in_pieces(StringIO(text, newline="").read)
        elif text:
            yield _Piece(text, starts_document=True)


def _pieces_of_file(path: Path, field: str, reading: Reading) -> Iterator[_Piece]:
    """A plain file is one document, which may be larger than memory."""
    with open_text(path, reading) as file:
        for piece in _in_pieces(file.read):
            first_line = piece.text.partition("\n")[0] if piece.starts_document else ""
            if first_line.startswith("{") and re.search(rf'[{{,]\s*"{re.escape(field)}"\s*:', first_line):
                raise UserError(
                    f"{path}:1: these are JSON rows, not plain text. Give the file the extension .jsonl."
                )
            reading.advance(len(piece.text))
            yield piece


def _in_pieces(read: Callable[[int], str]) -> Iterator[_Piece]:
    """A tokenizer takes a hundred times a text's size in memory."""
    text, first = read(_PIECE_CHARACTERS), True
    while text:
        following = read(_PIECE_CHARACTERS)
        whole_words = _UP_TO_LAST_WORD.match(text) if following else None
        cut = whole_words.end() if whole_words else len(text)
        yield _Piece(text[:cut], starts_document=first)
        text, first = text[cut:] + following, False


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch, characters = [], 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
