"""What the formats share whose rows each make one sample out of a few short texts."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch

from shardtrain.config.problems import counted
from shardtrain.config.schema.data import DataConfig
from shardtrain.data.formats.base import Format, Purpose
from shardtrain.data.preparing.cache import ArrayFile, Writer
from shardtrain.data.preparing.files import Selection
from shardtrain.data.preparing.framing import Framed, FramingTokenizer
from shardtrain.data.preparing.rows import ROW_SUFFIXES, Row, rows_to_tokenize, some_fields
from shardtrain.data.preparing.tokenizer import Tokenizer
from shardtrain.errors import UserError
from shardtrain.terminal import log

_ROWS_AT_ONCE = 1024


class FramedFormat(Format):
    """A format whose texts stand between their model's special tokens."""

    tokenizer: FramingTokenizer
    tokenizes = True

    def __init__(self, config: DataConfig, tokenizer: Tokenizer, purpose: Purpose) -> None:
        framing = FramingTokenizer(config.tokenizer or purpose.model.hf, purpose.model.trust_remote_code)
        super().__init__(config, framing, purpose)

    @property
    def special_tokens(self) -> dict[str, int | None]:
        return self.tokenizer.special_tokens


class TableFormat(FramedFormat):
    suffixes = ROW_SUFFIXES
    ragged = True

    def rows(self, selection: Selection, columns: Collection[str]) -> Iterator[list[Row]]:
        """As many at a time as a tokenizer is best given."""
        with rows_to_tokenize(selection, columns) as rows:
            while some := list(islice(rows, _ROWS_AT_ONCE)):
                yield some

    def report(self, key: str, facts: dict[str, Any]) -> dict[str, int]:
        """Tell the user what is not trained on, and return the counts under names for people."""
        counts, limit = Counter(facts["counts"]), self.config.seq_len
        if not counts["rows"]:
            raise UserError(f"{key}: holds no row.")
        if counts["cut"]:
            log.warning(
                f"{key}: {counts['cut']:,} of {counted(counts['texts'], 'text')} are cut to {limit} tokens. "
                "A larger data.seq_len keeps more."
            )
        if unread := list(facts["unread"].items()):
            names = some_fields([f"'{name}'" for name, _ in unread])
            log.warning(f"{key}: these fields are not read: {names}. The first is at {unread[0][1]}.")
        return {"rows": counts["rows"], "tokens": counts["tokens"], f"cut to {limit} tokens": counts["cut"]}


@dataclass
class TextWriter:
    """Stores the texts of one row after another, as `Texts` reads them."""

    writer: Writer
    counts: Counter[str] = field(default_factory=Counter)
    unread: dict[str, str] = field(default_factory=dict)  # each field, and the first row that has it
    largest_token: int = 0

    def __post_init__(self) -> None:
        for name in ("text_edges", "row_edges"):
            self.writer.append(name, np.array([0]))

    def append(self, row: Row, texts: Sequence[Framed], read: Iterable[str]) -> None:
        for name in sorted({*row.fields, *row.unread}.difference(read)):
            self.unread.setdefault(name, row.where)
        for ids, _, was_cut in texts:
            if not len(ids):
                raise row.error("the tokenizer makes no token of its text. Correct or remove the row.")
            self.counts.update(texts=1, tokens=len(ids), cut=int(was_cut))
            self.largest_token = int(ids.max(initial=self.largest_token))
            self.writer.append("tokens", ids)
            self.writer.append("text_edges", np.array([self.counts["tokens"]]))
        self.counts["rows"] += 1
        self.writer.append("row_edges", np.array([self.counts["texts"]]))

    def facts(self) -> dict[str, Any]:
        return {"counts": self.counts, "unread": self.unread, "largest_token": self.largest_token}


@dataclass(frozen=True)
class Texts:
    """For each row, the ids of each of its texts."""

    tokens: ArrayFile
    text_edges: ArrayFile
    row_edges: ArrayFile

    def __len__(self) -> int:
        return len(self.row_edges) - 1

    def __getitem__(self, index: int) -> list[np.ndarray]:
        edges = self.text_edges[self.row_edges[index] : self.row_edges[index + 1] + 1].tolist()
        return [self.tokens[start:stop] for start, stop in pairwise(edges)]


def text_of(row: Row, name: str, key: str) -> str:
    """`key` is the recipe's key that names the field."""
    if row.fields.get(name) is None:
        others = ", ".join(other for other in (*row.fields, *row.unread) if other != name) or "nothing"
        raise row.error(f"the row has no '{name}', only: {others}. {key} names the field to read.")
    if not (text := row.string(name, row.fields[name])).strip():
        raise row.error(f"'{name}' is empty. Fill it in, or remove the row.")
    return text


def padded(texts: Sequence[np.ndarray], filling: int) -> torch.Tensor:
    """On the right, so that a text's positions do not depend on its neighbours."""
    rows = np.full((len(texts), max(map(len, texts))), filling, np.int64)
    for row, ids in zip(rows, texts, strict=True):
        row[: len(ids)] = ids
    return torch.from_numpy(rows)


def model_inputs(texts: Sequence[np.ndarray], pad_id: int) -> dict[str, torch.Tensor]:
    ids, lengths = padded(texts, pad_id), torch.tensor([len(text) for text in texts])
    return {"input_ids": ids, "attention_mask": (torch.arange(ids.shape[1]) < lengths[:, None]).long()}
