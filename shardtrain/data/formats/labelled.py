"""The `labelled` format: a text or two, with a class or a number."""

from collections import Counter
from dataclasses import asdict, dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from shardtrain.config.problems import did_you_mean
from shardtrain.data.formats.labels import SeenLabels, in_order, read_label
from shardtrain.data.formats.tables import TableFormat, TextWriter, model_inputs, padded, text_of
from shardtrain.data.preparing.cache import ArrayFile, Entry, Writer, cached
from shardtrain.data.preparing.files import Selection, signature
from shardtrain.data.preparing.framing import Framed
from shardtrain.data.preparing.rows import Row
from shardtrain.data.samples import Collate, Corpus, content_hash
from shardtrain.errors import UserError
from shardtrain.terminal import log

# Raise it whenever a row would give other tokens or another label, so that no older entry is taken for it.
_REVISION = 3
_SECOND_TEXT = "text_pair"
_CLASSES_COUNTED = 20
_UNLABELLED = {"-1", "-100"}


class LabelledText(NamedTuple):
    ids: np.ndarray
    types: np.ndarray
    label: int | float


@dataclass(frozen=True)
class LabelledTexts:
    tokens: ArrayFile
    types: ArrayFile
    edges: ArrayFile
    labels: ArrayFile
    class_of_code: list[int] | None  # None for regression

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> LabelledText:
        span, label = slice(self.edges[index], self.edges[index + 1]), self.labels[index].item()
        label = label if self.class_of_code is None else self.class_of_code[label]
        return LabelledText(self.tokens[span], self.types[span], label)


class LabelledFormat(TableFormat):
    def survey(self, training: list[Selection]) -> None:
        seen = [SeenLabels(**self._entry(selection).facts["labels"]) for selection in training]
        fraction = next((labels.first_fraction for labels in seen if labels.first_fraction), None)
        self.regression = bool(fraction if self._told is None else self._told)
        if not self.regression:
            self._settle_classes(seen)
        elif fraction and not self._told:
            log.info(f"task: regression, since the label at {fraction[0]} is {fraction[1]}.")

    def open(self, selection: Selection) -> Corpus:
        entry = self._entry(selection)
        arrays, seen = entry.arrays, SeenLabels(**entry.facts["labels"])
        counts, class_of_code = self.report(selection.key, entry.facts), None
        if not self.regression:
            class_of_code = self._class_of_code(seen)
            if len(seen.classes) <= _CLASSES_COUNTED:
                counts |= {f"labelled {name}": seen.classes[name][1] for name in in_order(set(seen.classes))}
        elif seen.first_word:
            where, word = seen.first_word
            raise UserError(
                f"{where}: the label is {word!r:.60}, among numbers to predict. Correct it, or if the "
                "labels name classes, set task.regression: false."
            )
        labels = arrays["numbers" if self.regression else "codes"]
        return Corpus(
            LabelledTexts(arrays["tokens"], arrays["types"], arrays["text_edges"], labels, class_of_code),
            f"{entry.digest}-{content_hash(class_of_code)}",
            self.tokenizer.vocab_size,
            entry.facts["largest_token"],
            counts,
        )

    def shown(self, batch: Any) -> list[tuple[str, bool]]:
        label = batch["labels"].item()
        text = self.tokenizer.decode(batch["input_ids"][0].tolist())
        return [(f"{text}\n", False), (self.classes[label] if self.classes else f"{label:.7g}", True)]

    @property
    def collate(self) -> Collate:
        return partial(collate_labelled, pad_id=self.tokenizer.pad_id)

    @property
    def _told(self) -> bool | None:
        """Whether the recipe asks for regression, in its own words or in transformers'."""
        args, told = self.purpose.model.args, self.purpose.task.regression
        if told is None and (args.get("num_labels") == 1 or args.get("problem_type") == "regression"):
            return True
        return told

    def _settle_classes(self, seen: list[SeenLabels]) -> None:
        rows: Counter[str] = Counter()
        first: dict[str, str] = {}
        for labels in seen:
            for name, (_, count, where) in labels.classes.items():
                rows[name] += count
                first.setdefault(name, where)
        if len(rows) == 1:
            raise UserError(
                f"data.train: every row has the label {min(rows)!r}, so there is nothing to learn."
            )
        declared = next((labels.declared for labels in seen if labels.declared), [])
        self.classes = declared if rows.keys() <= set(declared) else in_order(set(rows))
        for name in rows.keys() & _UNLABELLED if "0" in rows else ():
            log.warning(
                f"{first[name]}: {name} is trained as a class, so the label 0 does not get the id 0. "
                "If it marks rows without a label, remove those."
            )
        if lone := [name for name, count in rows.items() if count == 1]:
            log.warning(
                f"{first[lone[0]]}: no other row has the label {lone[0]!r:.60}. {len(lone):,} of the "
                f"{len(rows):,} classes have one row. If the labels are amounts, set task.regression: true."
            )
        spelling: dict[str, str] = {}
        for name in rows:
            if (other := spelling.setdefault(name.casefold(), name)) != name:
                log.warning(f"{first[name]}: {name!r:.60} and {other!r:.60} are trained as two classes.")

    def _class_of_code(self, seen: SeenLabels) -> list[int]:
        class_of = {name: label for label, name in enumerate(self.classes or ())}
        unseen = [[where, name] for name, (_, _, where) in seen.classes.items() if name not in class_of]
        if seen.first_fraction and self._told is None:
            unseen.append(seen.first_fraction)
        for where, name in unseen:
            hint = did_you_mean(name, class_of) or " Correct it, or add rows of that class to data.train."
            raise UserError(f"{where}: the label {name!r:.60} is in no row of the training data.{hint}")
        return [class_of[name] for name in seen.classes]

    def _entry(self, selection: Selection) -> Entry:
        config = self.config
        settings = [config.text_field, config.text_pair_field, config.label_field, config.seq_len, self._told]
        inputs = [signature(selection.sources), self.tokenizer.identity(), settings, _REVISION]
        return cached(config, "labelled", inputs, partial(self._build, selection))

    def _build(self, selection: Selection, writer: Writer) -> dict[str, Any]:
        config, texts, seen = self.config, TextWriter(writer), SeenLabels()
        columns = [config.text_field, config.label_field, config.text_pair_field or _SECOND_TEXT]
        for rows in self.rows(selection, columns):
            framed = [
                text for _, alike in groupby(rows, self._has_two_texts) for text in self._framed([*alike])
            ]
            for row, text in zip(rows, framed, strict=True):
                label = read_label(row, config.label_field, self._told)
                seen.declared = seen.declared or row.class_names.get(config.label_field)
                texts.append(row, [text], columns)
                writer.append("types", text.types)
                writer.append("codes", np.array([seen.code_of(label, row.where, self._told)], np.int32))
                writer.append("numbers", np.array([label.number], np.float32))
        return texts.facts() | {"labels": asdict(seen)}

    def _has_two_texts(self, row: Row) -> bool:
        return bool(self.config.text_pair_field or row.fields.get(_SECOND_TEXT))

    def _framed(self, rows: list[Row]) -> list[Framed]:
        config, seconds = self.config, None
        firsts = [text_of(row, config.text_field, "data.text_field") for row in rows]
        if self._has_two_texts(rows[0]):
            name = config.text_pair_field or _SECOND_TEXT
            seconds = [text_of(row, name, "data.text_pair_field") for row in rows]
        return self.tokenizer.framed(firsts, config.seq_len, seconds)


def collate_labelled(texts: list[LabelledText], pad_id: int) -> dict[str, torch.Tensor]:
    ids, types, labels = zip(*texts, strict=True)
    batch = model_inputs(ids, pad_id) | {"labels": torch.tensor(labels)}
    return batch | {"token_type_ids": padded(types, 0)} if any(map(np.any, types)) else batch
