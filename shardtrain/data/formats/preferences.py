"""From files of preferences to pairs of tokenized chats: one with the chosen reply, one with the rejected."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from shardtrain.data.formats.chat.base import ConversationFormat
from shardtrain.data.formats.chat.preference_rows import COLUMNS, Preference, read_preference
from shardtrain.data.formats.chat.samples import AnyChat, Chats, collate_chats, keys_of_chat
from shardtrain.data.formats.chat.tokenizing import ChatWriter
from shardtrain.data.formats.fields import Fields
from shardtrain.data.formats.findings import warn_of_findings
from shardtrain.data.formats.row_format import longest_span
from shardtrain.data.preparing.files import Selection
from shardtrain.data.preparing.row import Row
from shardtrain.data.samples import Collate, Corpus, Longest
from shardtrain.errors import UserError
from shardtrain.terminal import log

_OUTCOMES = {
    "cut": "cut to {} tokens",
    "too_long": "dropped for having more than {} tokens",
    "parts_late": "dropped for not differing in the first {} tokens",
    "same": "dropped for having the same reply twice",
}

Pair = tuple[AnyChat, AnyChat]


@dataclass(frozen=True)
class PreferencePairs:
    chats: Chats

    def __len__(self) -> int:
        return len(self.chats) // 2

    def __getitem__(self, index: int) -> Pair:
        return self.chats[2 * index], self.chats[2 * index + 1]


def collate_pairs(pairs: list[Pair], collate: Collate = collate_chats) -> dict[str, torch.Tensor]:
    return collate([pair[side] for side in range(2) for pair in pairs])


class PreferenceFormat(ConversationFormat):
    columns = COLUMNS
    splits_chats = False

    def open(self, selection: Selection) -> Corpus:
        settings = [self.tokenizer.recipe_template, self.config.overlong]
        corpus = self.open_chats(selection, "preferences", settings)
        assert isinstance(corpus.samples, Chats) and corpus.longest
        pairs, (tokens, index) = PreferencePairs(corpus.samples), longest_span(corpus.samples.edges)
        longest = (corpus.longest.sample,) * 2 if corpus.has_images else pairs[index // 2]
        return replace(corpus, samples=pairs, longest=Longest(tokens, longest))

    def keys_of(self, samples: Any, index: int) -> tuple[int, int]:
        return keys_of_chat(samples[index][0])

    @property
    def collate(self) -> Collate:
        return partial(collate_pairs, collate=self.collate_chats)

    def read_row(self, fields: Fields) -> Preference:
        return read_preference(fields)

    def write(self, some_rows: Iterator[list[tuple[Row, Any]]], chats: ChatWriter) -> dict[str, Any]:
        firsts: dict[str, str] = {}
        first_with_prompt: dict[bool | None, str] = {}  # by whether that is implicit
        for rows in some_rows:
            texts = [chats.rendered(row, *preference.conversations) for row, preference in rows]
            for (row, preference), (one, other), pair in zip(
                rows, texts, chats.tokenized(texts), strict=True
            ):
                first_with_prompt.setdefault(preference.is_implicit, row.where)
                if {True, False} <= first_with_prompt.keys():
                    raise UserError(
                        f"{first_with_prompt[True]}: the row has no prompt, and others have one, such as "
                        f"{first_with_prompt[False]}. Fill it in, or remove the row."
                    )
                shared = _shared_length(pair[0].tokens, pair[1].tokens)
                outcome = "same" if one == other else self._outcome(pair, shared)
                chats.findings.counts.update(["read", outcome])
                firsts.setdefault(outcome, row.where)
                if outcome in ("whole", "cut"):
                    for chat in _scored(pair, shared):
                        chats.append(chat.cut(self.seq_len))
        return chats.facts() | {"firsts": firsts}

    def _outcome(self, pair: list[AnyChat], shared: int) -> str:
        if max(len(chat.tokens) for chat in pair) <= self.seq_len:
            return "whole" if any(chat.in_reply[shared:].any() for chat in pair) else "same"
        if self.config.overlong == "drop":
            return "too_long"
        return "cut" if any(chat.in_reply[shared : self.seq_len].any() for chat in pair) else "parts_late"

    def report(self, key: str, facts: dict[str, Any]) -> dict[str, int]:
        counts = Counter(facts["counts"])
        found = {name: words.format(self.seq_len) for name, words in _OUTCOMES.items() if counts[name]}
        losses = " and ".join(
            f"{counts[name]:,} {words} (first at {facts['firsts'][name]})" for name, words in found.items()
        )
        advice = self.advice_on_length if found.keys() - {"same"} else ""
        if not counts["read"]:
            raise UserError(f"{key}: holds no preference.")
        if not counts["tokens"]:
            raise UserError(f"{key}: none of its {counts['read']:,} pairs is left: {losses}.{advice}")
        if losses:
            log.warning(f"{key}: of {counts['read']:,} pairs, {losses}.{advice}")
        warn_of_findings(key, facts)
        sizes = {"pairs": counts["read"], "tokens": counts["tokens"], "tokens with a loss": counts["trained"]}
        return sizes | {words: counts[name] for name, words in found.items()}


def _scored(pair: list[AnyChat], shared: int) -> list[AnyChat]:
    """A token may straddle the prompt's end, in one reply only. So both are scored from the same place."""
    start = min([shared, *np.flatnonzero(pair[0].in_reply)[:1]])
    for in_reply in (chat.in_reply for chat in pair):
        in_reply[:start] = False
        in_reply[start : start + in_reply[start:].argmax() if in_reply.any() else start] = True
    return pair


def _shared_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    return int(min([length, *np.flatnonzero(one[:length] != other[:length])[:1]]))
