"""The `text` format: documents, tokenized once, in pieces, into one run of tokens."""

import hashlib
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from io import StringIO
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardtrain.data.formats.base import Split
from shardtrain.data.formats.digests import SMALL, Checksum, digest_of, probes, read_digest
from shardtrain.data.formats.documents import KEYS, STARTS, Documents, without_held_out_copies
from shardtrain.data.formats.findings import warn_of_findings
from shardtrain.data.formats.windows import WindowFormat
from shardtrain.data.preparing.bucket_cache import by_content, with_local
from shardtrain.data.preparing.cache import CacheEntry, Writer, cached, find
from shardtrain.data.preparing.files import (
    COMPRESSIONS,
    HubDataset,
    Selection,
    Source,
    kind_of,
    signature,
    total_bytes,
)
from shardtrain.data.preparing.parts import WHOLE, Part, in_parts
from shardtrain.data.preparing.pieces import Piece, prepared
from shardtrain.data.preparing.progress import Advance
from shardtrain.data.preparing.row import some_fields
from shardtrain.data.preparing.rows import (
    ROW_SUFFIXES,
    SPREADSHEET_SUFFIXES,
    has_parts,
    hub_shards,
    read_rows,
)
from shardtrain.data.preparing.text_files import Reading, open_text
from shardtrain.data.samples import Corpus
from shardtrain.errors import UserError
from shardtrain.storage import concurrently, is_remote

# Raise it whenever a file would give other tokens, so that no older entry is taken for it.
_REVISION = 3
_MOST_PLAIN_PARTS = 64
_PIECE_CHARACTERS = 1 << 15
_BATCH_CHARACTERS = 1 << 20  # a tokenizer spreads the passages of a batch over its threads
# Tokenizers do not merge across the start of a word, so a text that is cut there gives the same tokens.
_UP_TO_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)


class _Passage(NamedTuple):
    text: str
    starts_document: bool
    is_own: bool = True
    """False for the rest of a document that another piece tokenizes."""


class TextFormat(WindowFormat):
    suffixes = (".txt", *ROW_SUFFIXES)
    tokenizes = True

    def open(self, selection: Selection) -> Corpus:
        config, key = self.config, selection.key
        settings = [self.tokenizer.identity(), config.text_field]
        released = self._first_revision(selection, [signature(selection.sources), *settings])
        entries = [released] if released else self._prepared(selection, settings)
        entries = with_local(config, entries, STARTS) if config.mask_documents else entries
        facts = [entry.facts for entry in entries]
        warn_of_findings(key, {"notes": _joined_notes(facts)})
        windows = Documents(entries, facts[0].get("lead", 0), self.seq_len, key, config.mask_documents)
        ids, counts = windows.ids, windows.counts
        if "documents" in facts[0]:
            counts = {"documents": sum(each["documents"] for each in facts)} | counts

        def whole() -> str:
            """As the cache names an entry that holds all of these tokens."""
            if released:
                return released.digest
            dtype = ids[:1].dtype
            digest = (
                digest_of([ids[:]], dtype)
                if is_small
                else read_digest(config, key, windows.layout, ids, dtype)
            )
            return hashlib.sha256(bytes.fromhex(digest)).hexdigest()

        is_small = len(ids) <= SMALL
        each: Any = concurrently if config.caches_in_bucket else map
        return Corpus(
            windows,
            whole() if is_small else f"{len(ids)} {digest_of(each(ids.__getitem__, probes(ids)))}",
            facts[0]["vocab_size"],
            _largest_token(facts),
            counts,
            read_digest=None if is_small else whole,
            checksum=None if is_small or released else Checksum.of_parts(facts),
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
        if needs_keys or config.mask_documents or config.encoding or kinds.intersection(SPREADSHEET_SUFFIXES):
            return None
        if (entry := find(config, "text", inputs)) is None:
            return None
        if "documents" in entry.facts:
            return None if config.add_bos is None and entry.facts["expects_bos"] else entry
        for path in filter(
            _is_plain, selection.paths
        ):  # the release before that took any file for UTF-8 text
            next(_passages_of_file(path, config.text_field, Reading()), None)
            with open_text(path) as file:
                if file.encoding != "utf-8-sig":
                    return None
        return None if config.add_bos is None and self.tokenizer.adds_bos else entry

    def _prepared(self, selection: Selection, settings: list[Any]) -> list[CacheEntry]:
        config = self.config
        settings = by_content(settings) if config.caches_in_bucket else settings
        settings = [*settings, config.add_bos, config.encoding, _REVISION]
        pieces = [
            Piece(
                [signature(sources), *settings, part, getattr(sources[0], "commits", [])[-1:]],
                size,
                partial(self._build, sources, part),
            )
            for sources, part, size in in_parts(selection.sources, self._most_parts)
        ]
        return prepared(config, "text", pieces, f"Tokenizing {selection.key}", self._before_documents)

    def _most_parts(self, source: Source) -> int:
        if isinstance(source, HubDataset):  # the hub is asked once, and every piece is of that commit

            def ask(_: Writer) -> dict[str, Any]:
                return {"shards": hub_shards(source), "commits": source.commits}

            facts = cached(self.config, "dataset", [signature([source])], ask).facts
            source.commits[:] = facts["commits"]
            return facts["shards"]
        if not _is_plain(source):
            return sys.maxsize if has_parts(source) else 1
        # Each part of a plain file decodes all before it, to cut the text where a single reader would.
        return 1 if is_remote(source) or source.suffix.lower() in COMPRESSIONS else _MOST_PLAIN_PARTS

    def _build(self, sources: list[Source], part: Part, writer: Writer, advance: Advance) -> dict[str, Any]:
        """Any document may turn out to follow another, so each gets the separator."""
        tokenizer, field = self.tokenizer, self.config.text_field
        bos, between = self._before_documents()
        lead = sum(map(len, between)) - sum(map(len, bos))
        reading, checksum, documents, largest = Reading(self.config.encoding, advance), Checksum(), 0, [0, 0]
        passages = (passage for source in sources for passage in _passages(source, field, reading, part))
        try:
            for batch in _batches(_keyed(passages, writer)):
                runs, starts, written = [], [], checksum.length
                for passage, ids in zip(batch, tokenizer.encode([each.text for each in batch]), strict=True):
                    if passage.starts_document:
                        starts.append(written)
                        has_own_bos = bos and np.array_equal(ids[:1], bos[0])
                        ids = np.concatenate([*between, ids[1:] if has_own_bos else ids])
                    runs.append(ids)
                    written += len(ids)
                tokens, first = np.concatenate(runs), 0 if checksum.length else lead
                writer.append("tokens", tokens)
                writer.append(STARTS, np.array(starts, np.int64))
                largest = [int(tokens[first:].max(initial=largest[0])), int(tokens.max(initial=largest[1]))]
                documents += len(starts)
                checksum.add(tokens)
        except UserError:
            if part != WHOLE and not isinstance(sources[0], HubDataset):  # for the line's number
                deque(
                    _passages(sources[0], field, Reading(self.config.encoding, lambda _: advance(0)), WHOLE),
                    0,
                )
            raise
        return {
            "vocab_size": tokenizer.vocab_size,
            "largest_token": largest,
            "documents": documents,
            "lead": lead,
            "notes": {} if part.number else reading.notes,
            **checksum.facts,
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


def _largest_token(facts: list[dict[str, Any]]) -> int:
    """A piece knows it without its first separator, and with it. A model may be sized by it."""
    if "lead" not in facts[0]:
        return facts[0]["largest_token"]
    first, *others = (each["largest_token"] for each in facts if each["checksum"][1])
    return max([first[0], *(other[1] for other in others)])


def _joined_notes(facts: list[dict[str, Any]]) -> dict[str, tuple[int, str]]:
    notes: dict[str, tuple[int, str]] = {}
    for note, (count, where) in (item for each in facts for item in each.get("notes", {}).items()):
        earlier, first = notes.get(note, (0, where))
        notes[note] = earlier + count, first
    return notes


def _is_plain(path: Path) -> bool:
    return kind_of(path) not in ROW_SUFFIXES


def _passages(source: Source, field: str, reading: Reading, part: Part) -> Iterator[_Passage]:
    if not isinstance(source, HubDataset) and _is_plain(source):
        yield from _passages_of_file(source, field, reading, part)
        return
    for row in read_rows(source, [field], reading, part, " Name the right one in data.text_field."):
        if field not in row.fields:
            raise row.error(
                f"the row has no '{field}', only: {some_fields(row.fields)}. "
                "data.text_field names the field that holds the text."
            )
        if len(text := row.string(field, row.fields[field])) > _BATCH_CHARACTERS:
            yield from _in_passages(StringIO(text, newline="").read)
        elif text:
            yield _Passage(text, starts_document=True)


def _passages_of_file(path: Path, field: str, reading: Reading, part: Part = WHOLE) -> Iterator[_Passage]:
    """A plain file is one document, which may be larger than memory."""
    own = part.share(total_bytes([path]) // _PIECE_CHARACTERS + 1)
    stop = sys.maxsize if part.number == part.of - 1 else own.stop
    with open_text(path, reading) as file:
        for number, passage in enumerate(_in_passages(file.read)):
            first_line = passage.text.partition("\n")[0] if passage.starts_document else ""
            if first_line.startswith("{") and re.search(rf'[{{,]\s*"{re.escape(field)}"\s*:', first_line):
                raise UserError(
                    f"{path}:1: these are JSON rows, not plain text. Give the file the extension .jsonl."
                )
            if own.start <= number < stop:
                reading.advance(len(passage.text))
                yield passage
            elif part.number == 0:
                yield passage._replace(is_own=False)
            elif number >= stop:
                return


def _keyed(passages: Iterable[_Passage], writer: Writer) -> Iterator[_Passage]:
    """The part's own passages. On the way, it writes a hash of each document that begins in them."""
    content = None
    for passage in chain(passages, [_Passage("", starts_document=True, is_own=False)]):
        if passage.starts_document:
            if content:
                writer.append(KEYS, np.frombuffer(content.digest(), np.int64))
            content = hashlib.blake2b(digest_size=8)
        if content:
            content.update(passage.text.encode())
        if passage.is_own:
            yield passage


def _in_passages(read: Callable[[int], str]) -> Iterator[_Passage]:
    """A tokenizer takes a hundred times a text's size in memory."""
    text, first = read(_PIECE_CHARACTERS), True
    while text:
        following = read(_PIECE_CHARACTERS)
        whole_words = _UP_TO_LAST_WORD.match(text) if following else None
        cut = whole_words.end() if whole_words else len(text)
        yield _Passage(text[:cut], starts_document=first)
        text, first = text[cut:] + following, False


def _batches(passages: Iterable[_Passage]) -> Iterator[list[_Passage]]:
    batch, characters = [], 0
    for passage in passages:
        batch.append(passage)
        characters += len(passage.text)
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
