"""The `tagged` format: a sentence's words, and a tag for each."""

import re
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from shardtrain.config.schema.data import DataConfig
from shardtrain.data.formats.base import Purpose
from shardtrain.data.formats.fields import Fields, as_list
from shardtrain.data.formats.labels import Classes, Label, SeenLabels, label_of
from shardtrain.data.formats.tables import TableFormat, TextWriter, longest_text, model_inputs, padded
from shardtrain.data.order.holdout import key_of
from shardtrain.data.preparing.cache import ArrayFile, CacheEntry, Writer
from shardtrain.data.preparing.conll import CONLL_SUFFIXES, conll_rows
from shardtrain.data.preparing.files import Selection, Source, kind_of
from shardtrain.data.preparing.row import Row
from shardtrain.data.preparing.rows import ROW_SUFFIXES
from shardtrain.data.preparing.text_files import Reading, open_text
from shardtrain.data.preparing.tokenizer import Tokenizer
from shardtrain.data.samples import NO_LOSS, Collate, Corpus, content_hash
from shardtrain.errors import UserError

_WORDS = ("tokens", "words")
_TAGS = ("tags", "ner_tags", "labels")
_LOOKED_AT = 1 << 16  # characters of a .tsv file
_SEVERAL = re.compile(r'\S \S|^"?\[.*,')
_MEANT_AS_LIST = re.compile(r"^\S{0,9}\[[^\w\s]\S{1,99}[^\w\s], ")
_UNTAGGED = -1  # the code of a token without a loss


class _Written(NamedTuple):
    words: list[str]
    tags: list[Label | None]
    declared: list[str] | None  # the tags in the order of their ids, if the table has them


class TaggedText(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray  # a word's tag at its first token, and NO_LOSS elsewhere


@dataclass(frozen=True)
class TaggedTexts:
    tokens: ArrayFile
    codes: ArrayFile
    edges: ArrayFile
    class_of_code: np.ndarray  # its last is for `_UNTAGGED`

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, index: int) -> TaggedText:
        span = slice(self.edges[index], self.edges[index + 1])
        return TaggedText(self.tokens[span], self.class_of_code[self.codes[span]])


class TaggedFormat(TableFormat):
    suffixes = (*ROW_SUFFIXES, *CONLL_SUFFIXES)

    def __init__(self, config: DataConfig, tokenizer: Tokenizer, purpose: Purpose) -> None:
        super().__init__(config, tokenizer, purpose)
        self.tokenizer.expect_words()

    def survey(self, training: list[tuple[Any, Selection]]) -> None:
        seen = [SeenLabels(**reader._entry(selection).facts["labels"]) for reader, selection in training]
        self._classes = Classes(seen, regression=False)
        self.classes = self._classes.names

    def open(self, selection: Selection) -> Corpus:
        entry = self._entry(selection)
        arrays, seen = entry.arrays, SeenLabels(**entry.facts["labels"])
        counts, class_of_code = self.report(selection.key, entry.facts), self._classes.ids_of(seen)
        samples = TaggedTexts(
            arrays["tokens"], arrays["codes"], arrays["text_edges"], np.array([*class_of_code, NO_LOSS])
        )
        return Corpus(
            samples,
            f"{entry.digest}-{content_hash(class_of_code)}",
            self.tokenizer.vocab_size,
            entry.facts["largest_token"],
            counts | self._classes.counts(seen, "tagged"),
            longest=longest_text(entry, samples),
        )

    def keys_of(self, samples: Any, index: int) -> tuple[int, int]:
        return (key := key_of(samples[index].ids)), key

    def shown(self, batch: Any) -> list[tuple[str, bool]]:
        pieces = []
        for token, label in zip(batch["input_ids"][0].tolist(), batch["labels"][0].tolist(), strict=True):
            pieces.append((f" {self.tokenizer.decode([token]).strip()}", False))
            if label != NO_LOSS:
                pieces.append((self._classes.names[label], True))
        return pieces

    @property
    def collate(self) -> Collate:
        return partial(collate_tagged, pad_id=self.tokenizer.pad_id)

    def rows_of(self, source: Source, columns: Collection[str], reading: Reading) -> Iterator[Row]:
        column = self.config.tags_field
        if isinstance(source, Path) and _is_conll(source, reading):
            if isinstance(column, str) or self.config.tokens_field:
                raise UserError(
                    f"{source}: the columns of a CoNLL file have no names. Remove data.tokens_field, and in "
                    "data.tags_field give the number of the tags' column, or nothing for the last."
                )
            return conll_rows(source, column, reading)
        if isinstance(column, int):
            raise UserError(f"{source}: its columns have names. Give that of the tags in data.tags_field.")
        return super().rows_of(source, columns, reading)

    @cached_property
    def _columns(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The names that the words may have, and those that the tags may."""
        words, tags = self.config.tokens_field, self.config.tags_field
        return (words,) if words else _WORDS, (tags,) if isinstance(tags, str) else _TAGS

    def _entry(self, selection: Selection) -> CacheEntry:
        return self.entry(
            selection, "tagged", [self.config.tokens_field, self.config.tags_field], self._build
        )

    def _build(self, selection: Selection, writer: Writer) -> dict[str, Any]:
        texts, seen = TextWriter(writer), SeenLabels()
        notes = texts.findings.notes
        for rows in self.read(selection, sum(self._columns, ()), texts.findings, self._read):
            framed = self.tokenizer.framed_words([written.words for _, written in rows], self.seq_len)
            for (row, (words, tags, declared)), (text, starts) in zip(rows, framed, strict=True):
                seen.declared = seen.declared or declared
                codes = np.full(len(text.ids), _UNTAGGED, np.int32)
                for word, tag in enumerate(tags):
                    code = _UNTAGGED if tag is None else seen.code_of(tag, row.where, regression=False)
                    if word in starts:
                        codes[starts[word]] = code
                if (codes == _UNTAGGED).all():
                    notes.add("skipped, since it has no word with a tag.", row.where)
                    continue
                if len(starts) < len(words) and not text.was_cut:
                    notes.add("the tokenizer makes no token of a word, whose tag is left out.", row.where)
                texts.append(row, [text])
                writer.append("codes", codes)
        return texts.facts() | {"labels": asdict(seen)}

    def _read(self, fields: Fields) -> _Written:
        row, found = fields.row, []
        for names, key in zip(self._columns, ("data.tokens_field", "data.tags_field"), strict=True):
            found.append(fields.first_of(*names) or names[0])
            fields.require(found[-1], key)
        words, tags = (_items(row, name, fields.take(name)) for name in found)
        if len(words) != len(tags):
            raise row.error(
                f"'{found[0]}' has {len(words):,} items and '{found[1]}' has {len(tags):,}. "
                "Give each word one tag."
            )
        return _Written(
            [row.string(found[0], word).strip() for word in words],
            [None if str(tag) == str(NO_LOSS) else label_of(fields, found[1], tag, False) for tag in tags],
            row.class_names.get(found[1]),
        )


def _items(row: Row, name: str, value: Any) -> list[Any]:
    """Of a list, or of a text with spaces between them."""
    if (items := as_list(value)) is not None:
        return items
    if _MEANT_AS_LIST.search(text := row.string(name, value)):
        raise row.error(f"'{name}' looks like a list, and cannot be read as one. Write it as JSON.")
    return text.split()


def _is_conll(path: Path, reading: Reading) -> bool:
    """Both kinds of file go by .tsv. In a table of sentences, two cells of a line have several items."""
    if kind_of(path) != ".tsv":
        return kind_of(path) in CONLL_SUFFIXES
    with open_text(path, Reading(reading.encoding)) as file:
        lines = file.read(_LOOKED_AT).splitlines()
    return all(sum(bool(_SEVERAL.search(cell)) for cell in line.split("\t")) < 2 for line in lines)


def collate_tagged(texts: list[TaggedText], pad_id: int) -> dict[str, torch.Tensor]:
    ids, labels = zip(*texts, strict=True)
    return model_inputs(ids, pad_id) | {"labels": padded(labels, NO_LOSS)}
