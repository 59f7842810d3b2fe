"""The `pairs` format: a text, and the one that belongs to it."""

import json
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from shardtrain.data.formats.fields import ANSWERS, PROMPT_PARTS, QUESTIONS, Fields, decoded
from shardtrain.data.formats.tables import TableFormat, Texts, TextWriter, longest_text, model_inputs, padded
from shardtrain.data.order.holdout import key_of
from shardtrain.data.preparing.cache import Writer
from shardtrain.data.preparing.files import Selection
from shardtrain.data.preparing.row import is_printed_list
from shardtrain.data.samples import NO_LOSS, Collate, Corpus

# A row may have more than these, such as a `source` that says where it is from.
_USUAL_FIELDS = (
    ("source", "target"),
    ("anchor", "positive"),
    ("query", "positive"),
    ("input", "output"),
    ("prompt", "completion"),
    ("question", "answer"),
)
_SOURCES = ("anchor", *QUESTIONS, "input", "prompt", "source")
_TARGETS = ("target", "positive", "pos", "completion", *ANSWERS)
_NEGATIVE_FIELDS = ("negative", "negatives", "neg", *(f"negative_{number}" for number in range(1, 101)))


class Pairs(NamedTuple):
    """A row's texts. Each target makes a sample, with the source and all the negatives."""

    source: str
    targets: list[str]
    negatives: list[str]


class PairFormat(TableFormat):
    """A sample is a list of arrays of ids: the source, the target, and then any negatives."""

    is_generated = False
    """Whether a decoder writes the target. Only a target that is compared can have negatives."""

    def open(self, selection: Selection) -> Corpus:
        config = self.config
        names = [config.source_field, config.target_field, config.negative_field]
        settings = [names, config.source_prefix, self.purpose.traits.prompts, self.is_generated]
        entry = self.entry(selection, "pairs", settings, self._build)
        counts = self.report(selection.key, entry.facts)
        if negatives := entry.facts["counts"]["texts"] - 2 * counts["rows"]:
            counts["negatives"] = negatives
        samples, largest = Texts(**entry.arrays), entry.facts["largest_token"]
        longest = longest_text(entry, samples)
        return Corpus(samples, entry.digest, self.tokenizer.vocab_size, largest, counts, longest=longest)

    def keys_of(self, samples: Any, index: int) -> tuple[int, int]:
        source, target, *_ = samples[index]
        return key_of(source), key_of(source, target)

    def _build(self, selection: Selection, writer: Writer) -> dict[str, Any]:
        texts, limit = TextWriter(writer), self.seq_len
        if self.is_generated:
            self.tokenizer.require_languages()
        named = [name for pair in self._usual_fields for name in pair]
        columns = [*named, *_SOURCES, *_TARGETS, *PROMPT_PARTS, *self._negative_fields, *self._nested]
        for rows in self.read(selection, columns, texts.findings, self._read):
            sources = self.tokenizer.framed([pairs.source for _, pairs in rows], limit)
            flat = [text for _, pairs in rows for text in (*pairs.targets, *pairs.negatives)]
            others = iter(self.tokenizer.framed(flat, limit, as_targets=self.is_generated))
            for (row, pairs), source in zip(rows, sources, strict=True):
                targets, negatives = (list(islice(others, len(some))) for some in pairs[1:])
                for target in targets:
                    texts.append(row, [source, target, *negatives])
        return texts.facts()

    def _read(self, fields: Fields) -> Pairs:
        config, row = self.config, fields.row
        for name in self._nested:
            fields.open_up(name)
        source, target = self._names(fields)
        if (
            source in PROMPT_PARTS
            and source in fields
            and not config.source_field
            and target not in PROMPT_PARTS
        ):
            first = fields.prompt()
        else:
            first = fields.filled(source, "data.source_field")
        fields.require(target, "data.target_field")
        if not (targets := self._texts(fields, target)):
            raise fields.empty(target)
        if (named := config.negative_field) and named not in row.fields:
            raise row.error(f"the row has no '{named}'. For a pair without negatives, leave it empty.")
        present = filter(fields.__contains__, self._negative_fields)
        negatives = [text for name in present for text in self._texts(fields, name)]
        return self._with_prompts(Pairs(first, targets, negatives))

    def _with_prompts(self, pairs: Pairs) -> Pairs:
        """The recipe's prefix takes the place of the model's own. The data may have that already."""
        query, document = self.purpose.traits.prompts
        prefix = self.config.source_prefix
        source = prefix + pairs.source if prefix else query + pairs.source.removeprefix(query)
        return Pairs(
            source, *([document + text.removeprefix(document) for text in some] for some in pairs[1:])
        )

    def _names(self, fields: Fields) -> tuple[str, str]:
        """The fields of the row's source and target."""
        for source, target in self._usual_fields:
            if source in fields and target in fields:
                return source, target
        source, target = self.config.source_field or "", self.config.target_field or ""
        source = source or fields.first_of(*(name for name in _SOURCES if name != target)) or "source"
        target = target or fields.first_of(*(name for name in _TARGETS if name != source)) or ""
        return source, target or dict(self._usual_fields).get(source, "target")

    def _texts(self, fields: Fields, name: str) -> list[str]:
        """A text or a list of them, less the blank ones. A decoder's target may only look like a list."""
        row, value = fields.row, fields.take(name)
        if not self.is_generated and isinstance(value, str):
            if isinstance(listed := decoded(value), list):
                value = listed
            elif is_printed_list(value):
                raise row.error(f"'{name}' looks like a list that Python printed. Write it as a JSON list.")
        if not isinstance(value, list):
            value = [row.string(name, value)]
        elif not all(isinstance(item, str | None) for item in value):  # such as the ids of texts
            raise row.error(f"'{name}' must be a list of texts, not {json.dumps(value, default=str):.60}.")
        return [text for text in value if text and row.string(name, text).strip()]

    @cached_property
    def _usual_fields(self) -> list[tuple[str, str]]:
        source, target = self.config.source_field, self.config.target_field
        named = dict.fromkeys((source or first, target or second) for first, second in _USUAL_FIELDS)
        return [(first, second) for first, second in named if first != second or (source and target)]

    @cached_property
    def _negative_fields(self) -> tuple[str, ...]:
        if self.is_generated:
            return ()
        return (self.config.negative_field,) if self.config.negative_field else _NEGATIVE_FIELDS

    @cached_property
    def _nested(self) -> list[str]:
        """The columns that a name such as `translation.en` reaches into."""
        names = self.config.source_field, self.config.target_field, self.config.negative_field
        return sorted({name.partition(".")[0] for name in names if name and "." in name})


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


class RetrievalFormat(PairFormat):
    """For `contrastive`: anchors, and the texts that they are to find or to pass over."""

    @property
    def collate(self) -> Collate:
        return partial(collate_retrieval, pad_id=self.tokenizer.pad_id)

    def shown(self, batch: Any) -> list[tuple[str, bool]]:
        texts = [
            self.tokenizer.decode(ids[mask.bool()].tolist())
            for side in (batch["anchors"], batch["candidates"])
            for ids, mask in zip(side["input_ids"], side["attention_mask"], strict=True)
        ]
        names = ["anchor", "positive", *["negative"] * (len(texts) - 2)]
        return [("\n".join(f"{name}: {text}" for name, text in zip(names, texts, strict=True)), False)]


def collate_retrieval(pairs: list[list[np.ndarray]], pad_id: int) -> dict[str, Any]:
    """`places` and `keys` have a row for each pair, and a column for its positive and for each negative.

    A place is the text's row in `candidates`. Equal texts have equal keys, and a key of 0 is padding.
    """
    candidates = [text for pair in pairs for text in pair[1:]]
    ends = np.cumsum([len(pair) - 1 for pair in pairs])[:-1]
    keys = np.array([key_of(text) | 1 for text in candidates])
    return {
        "anchors": model_inputs([pair[0] for pair in pairs], pad_id),
        "anchor_keys": torch.tensor([key_of(pair[0]) for pair in pairs]),
        "candidates": model_inputs(candidates, pad_id),
        "places": padded(np.split(np.arange(len(candidates)), ends), 0),
        "keys": padded(np.split(keys, ends), 0),
    }
