"""The `text` format: documents, tokenized once into one run of tokens."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardtrain.config.schema.data import Files
from shardtrain.data.formats.windows import WindowFormat, Windows
from shardtrain.data.preparing.cache import Writer, cached
from shardtrain.data.preparing.files import Source, find_sources, signature, total_bytes
from shardtrain.data.preparing.progress import Advance, progress
from shardtrain.data.preparing.rows import ROW_SUFFIXES, open_text, read_rows
from shardtrain.data.samples import Corpus

_PIECE_CHARACTERS = 1 << 15
_BATCH_CHARACTERS = 1 << 20  # a tokenizer spreads the pieces of a batch over its threads
# Tokenizers do not merge across the start of a word, so a text that is cut there gives the same tokens.
_UP_TO_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)


class _Piece(NamedTuple):
    text: str
    starts_document: bool


class TextFormat(WindowFormat):
    def open(self, files: Files, key: str) -> Corpus:
        config, tokenizer = self.config, self.tokenizer
        sources = find_sources(files, key, (".txt", *ROW_SUFFIXES))

        def build(writer: Writer) -> dict[str, Any]:
            largest, started = 0, False
            with progress(f"Tokenizing {key}", total_bytes(sources)) as advance:
                pieces = (
                    piece for source in sources for piece in _pieces(source, config.text_field, advance)
                )
                for batch in _batches(pieces):
                    runs = []
                    for piece, ids in zip(
                        batch, tokenizer.encode([piece.text for piece in batch]), strict=True
                    ):
                        runs += [tokenizer.separator, ids] if piece.starts_document and started else [ids]
                        started = True
                    tokens = np.concatenate(runs)
                    writer.append("tokens", tokens)
                    largest = int(tokens.max(initial=largest))
            return {"vocab_size": tokenizer.vocab_size, "largest_token": largest}

        entry = cached(config, "text", [signature(sources), tokenizer.identity(), config.text_field], build)
        return Corpus(Windows(list(entry.arrays.values()), config.seq_len, key), entry.digest, **entry.facts)


def _pieces(source: Source, field: str, advance: Advance) -> Iterator[_Piece]:
    if isinstance(source, Path) and source.suffix.lower() not in ROW_SUFFIXES:
        yield from _pieces_of_file(source, advance)
        return
    for row in read_rows(source, [field], advance):
        if field not in row.fields:
            raise row.error(
                f"the row has no '{field}', only: {', '.join(row.fields) or 'nothing'}. "
                "data.text_field names the field that holds the text."
            )
        if text := row.string(field, row.fields[field]):
            yield _Piece(text, starts_document=True)


def _pieces_of_file(path: Path, advance: Advance) -> Iterator[_Piece]:
    """A plain file is one document, which may be larger than memory."""
    with open_text(path) as file:
        text, first = file.read(_PIECE_CHARACTERS), True
        while text:
            following = file.read(_PIECE_CHARACTERS)
            whole_words = _UP_TO_LAST_WORD.match(text) if following else None
            cut = whole_words.end() if whole_words else len(text)
            advance(cut)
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
