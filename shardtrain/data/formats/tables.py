"""What the formats share whose rows each make one sample out of a few texts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from shardtrain.config.chat_templates import STANDARD_TEMPLATES
from shardtrain.config.problems import counted
from shardtrain.config.schema.data import DataConfig
from shardtrain.data.formats.base import Format, Purpose
from shardtrain.data.formats.findings import Findings, warn_of_findings
from shardtrain.data.formats.row_format import RowFormat, longest_span
from shardtrain.data.preparing.cache import ArrayFile, CacheEntry, Writer
from shardtrain.data.preparing.framing import Framed, FramingTokenizer
from shardtrain.data.preparing.row import Row
from shardtrain.data.preparing.tokenizer import Tokenizer
from shardtrain.data.samples import Longest, Samples
from shardtrain.errors import UserError
from shardtrain.terminal import log


class FramedFormat(Format):
    """A format whose texts stand between their model's special tokens."""

    tokenizer: FramingTokenizer
    tokenizes = True

    def __init__(self, config: DataConfig, tokenizer: Tokenizer, purpose: Purpose) -> None:
        languages = config.model_dump(include={"src_lang", "tgt_lang"}, exclude_none=True)
        name, trusted = config.tokenizer or purpose.model.source, purpose.model.trust_remote_code
        standard = STANDARD_TEMPLATES.get(config.chat_template or "")
        added = [
            *(standard.special_tokens if standard and name not in (None, "bytes") else ()),
            *config.special_tokens,
        ]
        framing = FramingTokenizer(name, trusted, languages, added, tokenizer.recipe_template)
        super().__init__(config, framing, purpose)

    @property
    def special_tokens(self) -> dict[str, int | None]:
        return self.tokenizer.special_tokens


class TableFormat(FramedFormat, RowFormat):
    def report(self, key: str, facts: dict[str, Any]) -> dict[str, int]:
        """Tell the user what is not trained on, and return the counts under names for people."""
        counts, limit = Counter(facts["counts"]), self.seq_len
        if not counts["rows"]:
            raise UserError(f"{key}: holds no row.")
        if counts["cut"]:
            log.warning(
                f"{key}: {counts['cut']:,} of {counted(counts['texts'], 'text')} are cut to {limit} tokens."
                f"{self.advice_on_length}"
            )
        warn_of_findings(key, facts)
        cut = {f"cut to {limit} tokens": counts["cut"]} if counts["cut"] or self.config.seq_len else {}
        return {"rows": counts["rows"], "tokens": counts["tokens"]} | cut


@dataclass
class TextWriter:
    """Stores the texts of one row after another, as `Texts` reads them."""

    writer: Writer
    findings: Findings = field(default_factory=Findings)
    largest_token: int = 0

    def __post_init__(self) -> None:
        for name in ("text_edges", "row_edges"):
            self.writer.append(name, np.array([0]))

    def append(self, row: Row, texts: Sequence[Framed]) -> None:
        counts = self.findings.counts
        for ids, _, was_cut in texts:
            if not len(ids):
                raise row.error("the tokenizer makes no token of its text. Correct or remove the row.")
            counts.update(texts=1, tokens=len(ids), cut=int(was_cut))
            self.largest_token = int(ids.max(initial=self.largest_token))
            self.writer.append("tokens", ids)
            self.writer.append("text_edges", np.array([counts["tokens"]]))
        counts["rows"] += 1
        self.writer.append("row_edges", np.array([counts["texts"]]))

    def facts(self) -> dict[str, Any]:
        return vars(self.findings) | {"largest_token": self.largest_token}


def longest_text(entry: CacheEntry, samples: Samples) -> Longest:
    tokens, text = longest_span(entry.arrays["text_edges"])
    return Longest(tokens, samples[int(entry.arrays["row_edges"][:].searchsorted(text, "right")) - 1])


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


def padded(texts: Sequence[np.ndarray], filling: int) -> torch.Tensor:
    """On the right, so that a text's positions do not depend on its neighbours."""
    rows = np.full((len(texts), max(map(len, texts))), filling, np.int64)
    for row, ids in zip(rows, texts, strict=True):
        row[: len(ids)] = ids
    return torch.from_numpy(rows)


def model_inputs(texts: Sequence[np.ndarray], pad_id: int) -> dict[str, torch.Tensor]:
    ids, lengths = padded(texts, pad_id), torch.tensor([len(text) for text in texts])
    return {"input_ids": ids, "attention_mask": (torch.arange(ids.shape[1]) < lengths[:, None]).long()}
