"""The `labelled` format: a text or two, with a class, a list of classes or a number."""

from dataclasses import asdict, dataclass
from functools import partial
from itertools import compress, groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from shardtrain.data.formats.fields import Fields
from shardtrain.data.formats.labels import FLAGS, Classes, Label, SeenLabels, read_label
from shardtrain.data.formats.tables import TableFormat, TextWriter, longest_text, model_inputs, padded
from shardtrain.data.order.holdout import key_of
from shardtrain.data.preparing.cache import ArrayFile, CacheEntry, Writer
from shardtrain.data.preparing.files import Selection
from shardtrain.data.preparing.framing import Framed
from shardtrain.data.samples import Collate, Corpus, content_hash
from shardtrain.errors import UserError
from shardtrain.terminal import log

_SECOND_TEXT = "text_pair"


class _Written(NamedTuple):
    texts: list[str]  # one, or a pair
    label: Label | list[Label]


class LabelledText(NamedTuple):
    ids: np.ndarray
    types: np.ndarray
    label: int | float | np.ndarray  # for a list, a 0 or 1 for each class


@dataclass(frozen=True)
class LabelLists:
    """For each row, a 0 or 1 for each class."""

    codes: ArrayFile
    edges: ArrayFile
    value_of_code: np.ndarray  # a class's id
    classes: int
    are_flags: bool  # the rows are written so already, and a value is 0 or 1

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        start, stop = self.edges[index : index + 2]
        values = self.value_of_code[self.codes[start:stop] if stop > start else []]
        return (values if self.are_flags else np.isin(np.arange(self.classes), values)).astype(np.float32)


@dataclass(frozen=True)
class LabelledTexts:
    tokens: ArrayFile
    types: ArrayFile
    edges: ArrayFile
    labels: ArrayFile | LabelLists
    class_of_code: list[int] | None  # None where `labels` are no codes

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> LabelledText:
        span, label = slice(self.edges[index], self.edges[index + 1]), self.labels[index]
        label = label if label.ndim else label.item()
        label = label if self.class_of_code is None else self.class_of_code[label]
        return LabelledText(self.tokens[span], self.types[span], label)


class LabelledFormat(TableFormat):
    def survey(self, training: list[tuple[Any, Selection]]) -> None:
        seen = [SeenLabels(**reader._entry(selection).facts["labels"]) for reader, selection in training]
        fraction = next((labels.first_fraction for labels in seen if labels.first_fraction), None)
        self.regression = bool(fraction if self._told is None else self._told)
        self.multi_label = any(labels.first_list for labels in seen)
        self._flags = seen[0].flags if all(labels.flags for labels in seen) else 0
        if self._flags:
            self.classes = [str(place) for place in range(self._flags)]
        elif not self.regression:
            self._classes = Classes(seen, self._told)
            self.classes = self._classes.names
            if self.multi_label and not self.classes:
                raise UserError(
                    "data.train: every row's list of labels is empty, so there is nothing to learn."
                )
        elif fraction and not self._told:
            log.info(f"task: regression, since the label at {fraction[0]} is {fraction[1]}.")

    def open(self, selection: Selection) -> Corpus:
        entry = self._entry(selection)
        arrays, seen = entry.arrays, SeenLabels(**entry.facts["labels"])
        counts, class_of_code = self.report(selection.key, entry.facts), None
        self._require_same_form(selection.key, seen)
        if self.regression:
            seen.require_plain_numbers(self._told)
        elif self._flags:
            class_of_code = [int(FLAGS[name]) for name in seen.classes]
        else:
            class_of_code = self._classes.ids_of(seen)
            if seen.first_fraction and self._told is None:
                raise self._classes.unknown(*seen.first_fraction)
            counts |= self._classes.counts(seen, "labelled")
        texts = partial(LabelledTexts, arrays["tokens"], arrays["types"], arrays["text_edges"])
        if self.multi_label:
            meaning = np.array(class_of_code), len(self.classes or ()), bool(self._flags)
            samples = texts(LabelLists(arrays["codes"], arrays["code_edges"], *meaning), None)
        else:
            samples = texts(arrays["numbers" if self.regression else "codes"], class_of_code)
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
        label, names = batch["labels"][0].tolist(), self.classes or []
        if self.multi_label:
            in_words = f"[{', '.join(compress(names, label))}]"
        else:
            in_words = names[label] if names else f"{label:.7g}"
        return [(f"{self.tokenizer.decode(batch['input_ids'][0].tolist())}\n", False), (in_words, True)]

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

    def _require_same_form(self, key: str, seen: SeenLabels) -> None:
        """As the training data's labels have."""
        if bool(seen.first_list) != self.multi_label:
            raise _mixed_forms(seen.first_list or "data.train", "data.train" if seen.first_list else key)
        if self._flags and seen.flags != self._flags:
            raise UserError(
                f"{key}: each list of the training data is a 0 or 1 for each of {self._flags} classes, and "
                "not all of these are. Write them in the same way."
            )
        if seen.first_repeat and not self._flags:
            raise UserError(
                f"{seen.first_repeat}: the list has a label twice. If it is a 0 or 1 for each class, every "
                "row's must be, and all of one length."
            )

    def _entry(self, selection: Selection) -> CacheEntry:
        config, traits = self.config, self.purpose.traits
        names = [config.text_field, config.text_pair_field, config.label_field]
        return self.entry(selection, "labelled", [names, self._told, traits.counts_end_tokens], self._build)

    def _build(self, selection: Selection, writer: Writer) -> dict[str, Any]:
        config, texts, seen = self.config, TextWriter(writer), SeenLabels()
        columns = [config.text_field, config.label_field, config.text_pair_field or _SECOND_TEXT]
        sizes, kinds, listed = set(), dict[bool, str](), 0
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
                kinds.setdefault(isinstance(label, list), row.where)
                if len(kinds) > 1:
                    raise _mixed_forms(kinds[True], kinds[False])
                labels = label if isinstance(label, list) else [label]
                codes = [seen.code_of(each, row.where, self._told) for each in labels]
                writer.append("codes", np.array(codes, np.int32))
                if isinstance(label, list):
                    edges = [listed + len(codes)] if seen.first_list else [0, len(codes)]
                    writer.append("code_edges", np.array(edges))
                    seen.add_list(label, row.where)
                    listed += len(codes)
                else:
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


def _mixed_forms(with_list: str, without: str) -> UserError:
    return UserError(
        f"{with_list}: the label is a list, and that of {without} is not. Give every row a list, such as "
        '["a"], or none.'
    )


def collate_labelled(texts: list[LabelledText], pad_id: int) -> dict[str, torch.Tensor]:
    ids, types, labels = zip(*texts, strict=True)
    wanted = np.stack(labels) if isinstance(labels[0], np.ndarray) else labels
    batch = model_inputs(ids, pad_id) | {"labels": torch.tensor(wanted)}
    return batch | {"token_type_ids": padded(types, 0)} if any(map(np.any, types)) else batch
