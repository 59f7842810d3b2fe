"""The `text` format: documents, tokenized once into one run of tokens."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardtrain.data.formats.windows import WindowFormat, Windows
from shardtrain.data.preparing.cache import Writer, cached
from shardtrain.data.preparing.files import Selection, Source, bytes_to_read, kind_of, signature
from shardtrain.data.preparing.progress import Advance, progress
from shardtrain.data.preparing.rows import ROW_SUFFIXES, read_rows
from shardtrain.data.preparing.text_files import open_text
from shardtrain.data.samples import Corpus
from shardtrain.errors import UserError
from shardtrain.terminal import log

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
        config, sources = self.config, selection.sources
        inputs = [signature(sources), self.tokenizer.identity(), config.text_field]
        # Only these inputs give other tokens than they once did; every other entry stays valid.
        if config.add_bos:
            inputs.append("with BOS")
        if any(path.suffix.lower() in (".jsonlines", ".ldjson") for path in selection.paths):
            inputs.append("as rows")
        entry = cached(config, "text", inputs, partial(self._build, selection))

        facts = entry.facts
        if "documents" not in facts:  # from a release that took any file for text
            for path in filter(_is_plain, selection.paths):
                next(_pieces_of_file(path, config.text_field, lambda _: None), None)
            facts = facts | {"expects_bos": config.add_bos is None and self.tokenizer.adds_bos}
        if config.add_bos is None and facts["expects_bos"]:
            log.warning(
                f"{selection.key}: the tokenizer starts a text with BOS, and these documents get none. "
                "Set data.add_bos: true for a model that was trained with it, or false to keep it out."
            )
        windows = Windows(list(entry.arrays.values()), config.seq_len, selection.key)
        counts = {"documents": facts["documents"]} if "documents" in facts else {}
        return Corpus(
            windows, entry.digest, facts["vocab_size"], facts["largest_token"], counts | windows.counts
        )

    def _build(self, selection: Selection, writer: Writer) -> dict[str, Any]:
        tokenizer, field = self.tokenizer, self.config.text_field
        first, between = self._before_documents()
        largest, documents = 0, 0
        with progress(f"Tokenizing {selection.key}", bytes_to_read(selection.sources)) as advance:
            pieces = (piece for source in selection.sources for piece in _pieces(source, field, advance))
            for batch in _batches(pieces):
                runs = []
                for piece, ids in zip(batch, tokenizer.encode([piece.text for piece in batch]), strict=True):
                    if piece.starts_document:
                        runs += between if documents else first
                        documents += 1
                    runs.append(ids)
                tokens = np.concatenate(runs)
                writer.append("tokens", tokens)
                largest = int(tokens.max(initial=largest))
        return {
            "vocab_size": tokenizer.vocab_size,
            "largest_token": largest,
            "documents": documents,
            "expects_bos": tokenizer.adds_bos,
        }

    def _before_documents(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The tokens that go before the first document, and before each later one."""
        separator = self.tokenizer.separator
        if not self.config.add_bos:
            return [], [separator]
        if (bos_id := self.tokenizer.token_id(self.tokenizer.bos_token)) is None:
            raise UserError("data.add_bos: the tokenizer has no BOS token. Remove this key.")
        bos = np.array([bos_id], separator.dtype)
        return [bos], [bos] if np.array_equal(bos, separator) else [separator, bos]


def _is_plain(path: Path) -> bool:
    return kind_of(path) not in ROW_SUFFIXES


def _pieces(source: Source, field: str, advance: Advance) -> Iterator[_Piece]:
    if isinstance(source, Path) and _is_plain(source):
        yield from _pieces_of_file(source, field, advance)
        return
    for row in read_rows(source, [field], advance):
        if field not in row.fields:
            raise row.error(
                f"the row has no '{field}', only: {', '.join(row.fields) or 'nothing'}. "
                "data.text_field names the field that holds the text."
            )
        if text := row.string(field, row.fields[field]):
            yield _Piece(text, starts_document=True)


def _pieces_of_file(path: Path, field: str, advance: Advance) -> Iterator[_Piece]:
    """A plain file is one document, which may be larger than memory."""
    with open_text(path) as file:
        text, first = file.read(_PIECE_CHARACTERS), True
        if text.startswith("{") and re.search(rf'[{{,]\s*"{re.escape(field)}"\s*:', text.partition("\n")[0]):
            raise UserError(
                f"{path}:1: these are JSON rows, not plain text. Give the file the extension .jsonl."
            )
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
