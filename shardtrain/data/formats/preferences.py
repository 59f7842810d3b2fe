"""From files of preferences to pairs of tokenized chats: one with the chosen reply, one with the rejected."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch

from shardtrain.data.formats.base import Format
from shardtrain.data.formats.chat.format import Findings, render_row, warn_of_findings, with_loss
from shardtrain.data.formats.chat.preference_rows import COLUMNS, as_chat_rows
from shardtrain.data.formats.chat.rendering import Renderer
from shardtrain.data.formats.chat.samples import Chat, Chats, collate_chats
from shardtrain.data.preparing.cache import Writer, cached
from shardtrain.data.preparing.files import Selection, signature
from shardtrain.data.preparing.rows import ROW_SUFFIXES, Row, rows_to_tokenize
from shardtrain.data.samples import Collate, Corpus
from shardtrain.errors import UserError
from shardtrain.terminal import log

# Raise it whenever a row would give other tokens or another loss, so that no older entry is taken for it.
_REVISION = 2
_ROWS_AT_ONCE = 128
_OUTCOMES = {
    "cut": "cut to {} tokens",
    "too_long": "dropped for having more than {} tokens",
    "parts_late": "dropped for not differing in the first {} tokens",
    "same": "dropped for having the same reply twice",
}

Pair = tuple[Chat, Chat]


@dataclass(frozen=True)
class Pairs:
    chats: Chats

    def __len__(self) -> int:
        return len(self.chats) // 2

    def __getitem__(self, index: int) -> Pair:
        return self.chats[2 * index], self.chats[2 * index + 1]


def collate_pairs(pairs: list[Pair]) -> dict[str, torch.Tensor]:
    return collate_chats([pair[side] for side in range(2) for pair in pairs])


class PreferenceFormat(Format):
    suffixes = ROW_SUFFIXES
    tokenizes = ragged = True

    def open(self, selection: Selection) -> Corpus:
        config, tokenizer = self.config, self.tokenizer
        settings = [tokenizer.recipe_template, config.seq_len, config.overlong, _REVISION]
        inputs = [signature(selection.sources), tokenizer.identity(), *settings]
        entry = cached(config, "preferences", inputs, partial(self._build, selection))
        facts = entry.facts
        counts = _report(selection.key, config.seq_len, facts)
        return Corpus(
            Pairs(Chats(**entry.arrays)),
            entry.digest,
            facts["vocab_size"],
            facts["largest_token"],
            counts,
            tuple(facts["stop_tokens"]),
        )

    @property
    def collate(self) -> Collate:
        return collate_pairs

    def _build(self, selection: Selection, writer: Writer) -> dict[str, Any]:
        renderer, findings = Renderer(self.tokenizer, split_chats=False), Findings()
        counts, seq_len, largest = findings.counts, self.config.seq_len, 0
        firsts: dict[str, str] = {}
        writer.append("edges", np.array([0]))
        with rows_to_tokenize(selection, COLUMNS) as rows:
            for row, (chosen, rejected) in self._tokenize(rows, renderer, findings):
                shared = _shared_length(chosen.tokens, rejected.tokens)
                counts.update(["read", outcome := self._outcome(chosen, rejected, shared)])
                firsts.setdefault(outcome, row.where)
                if outcome not in ("whole", "cut"):
                    continue
                # A token may straddle the prompt's end, in one reply only. All that differs must be scored.
                start = min([shared, *np.flatnonzero(chosen.in_reply)[:1]])
                for tokens in (chosen.tokens[:seq_len], rejected.tokens[:seq_len]):
                    counts.update(tokens=len(tokens), trained=len(tokens) - max(1, int(start)))
                    largest = int(tokens.max(initial=largest))
                    writer.append("tokens", tokens)
                    writer.append("in_reply", np.arange(len(tokens)) >= start)
                    writer.append("edges", np.array([counts["tokens"]]))
        return {
            "counts": counts,
            "firsts": firsts,
            "unread": findings.unread,
            "left_out": findings.left_out,
            "stop_tokens": renderer.stop_tokens(),
            "vocab_size": self.tokenizer.vocab_size,
            "largest_token": largest,
        }

    def _tokenize(
        self, rows: Iterator[Row], renderer: Renderer, findings: Findings
    ) -> Iterator[tuple[Row, list[Chat]]]:
        while some := list(islice(rows, _ROWS_AT_ONCE)):
            texts = []
            for chosen, rejected in map(as_chat_rows, some):  # what both have is reported once
                texts += render_row(chosen, renderer, findings) + render_row(rejected, renderer, Findings())
            encoded = self.tokenizer.encode_with_ends([text for text, _ in texts])
            chats = [with_loss(text, *ids) for text, ids in zip(texts, encoded, strict=True)]
            yield from ((row, chats[2 * index : 2 * index + 2]) for index, row in enumerate(some))

    def _outcome(self, chosen: Chat, rejected: Chat, shared: int) -> str:
        longest = max(len(chosen.tokens), len(rejected.tokens))
        if shared == longest:
            return "same"
        if longest <= self.config.seq_len:
            return "whole"
        if self.config.overlong == "drop":
            return "too_long"
        return "cut" if shared < self.config.seq_len else "parts_late"


def _shared_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    return int(min([length, *np.flatnonzero(one[:length] != other[:length])[:1]]))


def _report(key: str, seq_len: int, facts: dict[str, Any]) -> dict[str, int]:
    """Tell the user what is not trained on, and return the counts under names for people."""
    counts = Counter(facts["counts"])
    found = {name: words.format(seq_len) for name, words in _OUTCOMES.items() if counts[name]}
    losses = " and ".join(
        f"{counts[name]:,} {words} (first at {facts['firsts'][name]})" for name, words in found.items()
    )
    advice = " A larger data.seq_len keeps more." if found.keys() - {"same"} else ""
    if not counts["read"]:
        raise UserError(f"{key}: holds no preference.")
    if not counts["tokens"]:
        raise UserError(f"{key}: none of its {counts['read']:,} pairs is left: {losses}.{advice}")
    if losses:
        log.warning(f"{key}: of {counts['read']:,} pairs, {losses}.{advice}")
    warn_of_findings(key, facts)
    sizes = {"pairs": counts["read"], "tokens": counts["tokens"], "tokens with a loss": counts["trained"]}
    return sizes | {words: counts[name] for name, words in found.items()}
