"""The `pairs` format: a text, and the one that belongs to it."""

from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from shardtrain.data.formats.chat.messages import decoded
from shardtrain.data.formats.tables import TableFormat, Texts, TextWriter, model_inputs, padded, text_of
from shardtrain.data.preparing.cache import Writer, cached
from shardtrain.data.preparing.files import Selection, signature
from shardtrain.data.preparing.rows import Row, is_printed_list
from shardtrain.data.samples import NO_LOSS, Collate, Corpus

# Raise it whenever a row would give other tokens, so that no older entry is taken for it.
_REVISION = 2
_USUAL_FIELDS = (
    ("source", "target"),
    ("anchor", "positive"),
    ("query", "positive"),
    ("input", "output"),
    ("prompt", "completion"),
    ("question", "answer"),
)
_NEGATIVE_FIELDS = ("negative", "negatives", *(f"negative_{number}" for number in range(1, 101)))


class Pair(NamedTuple):
    source: str
    others: list[str]  # the target, and then any negatives
    fields: list[str]  # those that were read


class PairFormat(TableFormat):
    """A sample is a list of arrays of ids: the source, the target, and then any negatives."""

    is_generated = False
    """Whether a decoder writes the target. Only a target that is compared can have negatives."""

    def open(self, selection: Selection) -> Corpus:
        config = self.config
        settings = [self._fields(), self._negative_fields(), config.source_prefix, self.is_generated]
        inputs = [
            signature(selection.sources),
            self.tokenizer.identity(),
            config.seq_len,
            settings,
            _REVISION,
        ]
        entry = cached(config, "pairs", inputs, partial(self._build, selection))
        counts = self.report(selection.key, entry.facts)
        if negatives := entry.facts["counts"]["texts"] - 2 * counts["rows"]:
            counts["negatives"] = negatives
        largest = entry.facts["largest_token"]
        return Corpus(Texts(**entry.arrays), entry.digest, self.tokenizer.vocab_size, largest, counts)

    def _build(self, selection: Selection, writer: Writer) -> dict[str, Any]:
        texts, limit = TextWriter(writer), self.config.seq_len
        columns = dict.fromkeys(
            name for names in (*self._fields(), self._negative_fields()) for name in names
        )
        nested = {name.partition(".")[0] for name in columns if "." in name}
        for rows in self.rows(selection, [*columns, *sorted(nested)]):
            rows = [_flattened(row, nested) for row in rows]
            pairs = [self._read(row) for row in rows]
            sources = self.tokenizer.framed(
                [self.config.source_prefix + pair.source for pair in pairs], limit
            )
            flat = [text for pair in pairs for text in pair.others]
            others = iter(self.tokenizer.framed(flat, limit, as_targets=self.is_generated))
            for row, pair, source in zip(rows, pairs, sources, strict=True):
                texts.append(row, [source, *islice(others, len(pair.others))], pair.fields)
        return texts.facts()

    def _read(self, row: Row) -> Pair:
        source, target = max(self._fields(), key=lambda names: sum(name in row.fields for name in names))
        first = text_of(row, source, "data.source_field")
        others, fields = [text_of(row, target, "data.target_field")], [source, target]
        if (named := self.config.negative_field) and named not in row.fields:
            raise row.error(f"the row has no '{named}'. For a pair without negatives, leave it empty.")
        for name in filter(row.fields.__contains__, self._negative_fields()):
            fields.append(name)
            for value in _negatives(row, name):
                if value is not None and row.string(name, value).strip():
                    others.append(value)
        return Pair(first, others, fields)

    def _fields(self) -> list[tuple[str, str]]:
        """The names that a row's two texts may have."""
        source, target = self.config.source_field, self.config.target_field
        named = dict.fromkeys((source or first, target or second) for first, second in _USUAL_FIELDS)
        return [(first, second) for first, second in named if first != second or (source and target)]

    def _negative_fields(self) -> tuple[str, ...]:
        if self.is_generated:
            return ()
        return (self.config.negative_field,) if self.config.negative_field else _NEGATIVE_FIELDS


def _flattened(row: Row, nested: set[str]) -> Row:
    """So that `translation.en` names a field."""
    fields = dict(row.fields)
    for name in nested:
        if isinstance(fields.get(name), dict):
            fields |= {f"{name}.{key}": value for key, value in fields.pop(name).items()}
    return row._replace(fields=fields)


def _negatives(row: Row, name: str) -> list[Any]:
    if isinstance(given := decoded(row.fields[name]), list):
        return given
    if isinstance(text := row.fields[name], str) and is_printed_list(text):
        raise row.error(f"'{name}' looks like a list that Python printed. Write it as a JSON list.")
    return [text]


class Seq2SeqFormat(PairFormat):
    is_generated = True

    def shown(self, batch: Any) -> list[tuple[str, bool]]:
        source, target = (self.tokenizer.decode(batch[name][0].tolist()) for name in ("input_ids", "labels"))
        return [(f"{source}\n", False), (target, True)]

    @property
    def collate(self) -> Collate:
        return partial(collate_seq2seq, pad_id=self.tokenizer.pad_id)


def collate_seq2seq(pairs: list[list[np.ndarray]], pad_id: int) -> dict[str, torch.Tensor]:
    sources, targets = zip(*pairs, strict=True)
    return model_inputs(sources, pad_id) | {"labels": padded(targets, NO_LOSS)}
