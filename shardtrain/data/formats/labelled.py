"""The `labelled` format: a text or two, with a class or a number."""

from collections import Counter
from dataclasses import asdict, dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from shardtrain.config.problems import did_you_mean
from shardtrain.data.formats.fields import Fields
from shardtrain.data.formats.labels import Classes, Label, SeenLabels, in_order, read_label
from shardtrain.data.formats.tables import TableFormat, TextWriter, longest_text, model_inputs, padded
from shardtrain.data.order.holdout import key_of
from shardtrain.data.preparing.cache import ArrayFile, CacheEntry, Writer
from shardtrain.data.preparing.files import Selection
from shardtrain.data.preparing.framing import Framed
from shardtrain.data.samples import Collate, Corpus, content_hash
from shardtrain.errors import UserError
from shardtrain.terminal import log

_SECOND_TEXT = "text_pair"
_CLASSES_COUNTED = 20


class _Written(NamedTuple):
    texts: list[str]  # one, or a pair
    label: Label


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
            self._classes = Classes(seen, self._told)
            self.classes = self._classes.names
        elif fraction and not self._told:
            log.info(f"task: regression, since the label at {fraction[0]} is {fraction[1]}.")

    def open(self, selection: Selection) -> Corpus:
        entry = self._entry(selection)
        arrays, seen = entry.arrays, SeenLabels(**entry.facts["labels"])
        counts, class_of_code = self.report(selection.key, entry.facts), None
        if self.regression:
            seen.require_plain_numbers(self._told)
        else:
            class_of_code, rows = self._class_of_code(seen), Counter[str]()
            for name, (_, count, _) in seen.classes.items():
                rows[self._classes.spelt(name)] += count
            if len(rows) <= _CLASSES_COUNTED:
                counts |= {f"labelled {name}": rows[name] for name in in_order(set(rows))}
        labels = arrays["numbers" if self.regression else "codes"]
        samples = LabelledTexts(
            arrays["tokens"], arrays["types"], arrays["text_edges"], labels, class_of_code
        )
        return Corpus(
            samples,
            f"{entry.digest}-{content_hash(class_of_code)}",
            self.tokenizer.vocab_size,
            entry.facts["largest_token"],
            counts,
            longest=longest_text(entry, samples),
        )

    def keys_of(self, samples: Any, index: int) -> tuple[int, int]:
        return (key := key_of(samples[index].ids)), key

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

    def _class_of_code(self, seen: SeenLabels) -> list[Any]:
        ids = {name: self._classes.id_of(name) for name in seen.classes}
        unseen = [[seen.classes[name][2], name] for name, label in ids.items() if label is None]
        if seen.first_fraction and self._told is None:
            unseen.append(seen.first_fraction)
        for where, name in unseen:
            hint = did_you_mean(name, self._classes.names)
            hint = hint or " Correct it, or add rows of that class to data.train."
            raise UserError(f"{where}: the label {name!r:.60} is in no row of the training data.{hint}")
        return list(ids.values())

    def _entry(self, selection: Selection) -> CacheEntry:
        config, traits = self.config, self.purpose.traits
        names = [config.text_field, config.text_pair_field, config.label_field]
        return self.entry(selection, "labelled", [names, self._told, traits.counts_end_tokens], self._build)

    def _build(self, selection: Selection, writer: Writer) -> dict[str, Any]:
        config, texts, seen = self.config, TextWriter(writer), SeenLabels()
        columns = [config.text_field, config.label_field, config.text_pair_field or _SECOND_TEXT]
        sizes = set()
        for rows in self.read(selection, columns, texts.findings, self._read):
            alike = groupby((written.texts for _, written in rows), self._way_to_frame)
            framed = [text for (_, as_text), some in alike for text in self._framed(list(some), as_text)]
            for (row, (own, label)), text in zip(rows, framed, strict=True):
                sizes.add(len(own))
                if len(sizes) > 1 and self.purpose.traits.counts_end_tokens:
                    raise row.error(
                        f"some rows have a '{columns[2]}' and others none, and this model cannot take both "
                        "in a batch. Give every row one, or none."
                    )
                seen.declared = seen.declared or row.class_names.get(config.label_field)
                texts.append(row, [text])
                writer.append("types", text.types)
                writer.append("codes", np.array([seen.code_of(label, row.where, self._told)], np.int32))
                writer.append("numbers", np.array([label.number], np.float32))
        return texts.facts() | {"labels": asdict(seen)}

    def _read(self, fields: Fields) -> _Written:
        config = self.config
        texts = [fields.filled(config.text_field, "data.text_field")]
        if config.text_pair_field or fields.peek(_SECOND_TEXT):
            texts.append(fields.filled(config.text_pair_field or _SECOND_TEXT, "data.text_pair_field"))
        return _Written(texts, read_label(fields, config.label_field, self._told))

    def _way_to_frame(self, texts: list[str]) -> tuple[int, bool]:
        """How many texts there are, and whether what spells a special token in them must stay text."""
        end = self.purpose.traits.counts_end_tokens and self.tokenizer.eos_token
        return len(texts), bool(end and any(end in text for text in texts))

    def _framed(self, rows: list[list[str]], as_text: bool) -> list[Framed]:
        firsts, *seconds = map(list, zip(*rows, strict=True))
        settings = {"split_special_tokens": True} if as_text else {}
        return self.tokenizer.framed(firsts, self.seq_len, seconds[0] if seconds else None, **settings)


def collate_labelled(texts: list[LabelledText], pad_id: int) -> dict[str, torch.Tensor]:
    ids, types, labels = zip(*texts, strict=True)
    batch = model_inputs(ids, pad_id) | {"labels": torch.tensor(labels)}
    return batch | {"token_type_ids": padded(types, 0)} if any(map(np.any, types)) else batch
