"""From files of conversations to a corpus of tokenized chats."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardtrain.config.problems import counted
from shardtrain.config.schema.data import DEFAULT_SEQ_LEN
from shardtrain.data.formats.chat.base import ChatRow, ConversationFormat
from shardtrain.data.formats.chat.conversations import COLUMNS, read_conversation
from shardtrain.data.formats.chat.packing import pack
from shardtrain.data.formats.chat.samples import AnyChat, collate_packs, keys_of_chat
from shardtrain.data.formats.chat.tokenizing import ChatWriter
from shardtrain.data.formats.fields import QUESTIONS, Fields
from shardtrain.data.formats.findings import warn_of_findings
from shardtrain.data.preparing.cache import CacheEntry, find
from shardtrain.data.preparing.files import Selection, kind_of, signature
from shardtrain.data.preparing.row import Row
from shardtrain.data.preparing.rows import SPREADSHEET_SUFFIXES
from shardtrain.data.samples import Collate, Corpus, Samples
from shardtrain.errors import UserError
from shardtrain.terminal import log


class ChatFormat(ConversationFormat):
    columns = COLUMNS

    def open(self, selection: Selection) -> Corpus:
        settings = [self.tokenizer.recipe_template, self.config.overlong, self.config.split_chats]
        return self.open_chats(selection, "chat", settings)

    def keys_of(self, samples: Any, index: int) -> tuple[int, int]:
        return keys_of_chat(samples[index])

    def row_starts(self, samples: Any) -> np.ndarray:
        every = np.arange(len(samples))
        return every if samples.continuations is None else np.delete(every, samples.continuations[:])

    def packed(self, corpus: Corpus, samples: Samples, identity: Any) -> Samples:
        return pack(samples, identity, self.most_tokens(corpus), self.config) if self.config.pack else samples

    def most_tokens(self, corpus: Corpus) -> int:
        """Unless the recipe says, a pack is as long as the longest chat. A whole context might not fit."""
        longest = super().most_tokens(corpus)
        if not self.config.pack:
            return longest
        return self.config.seq_len or min(self.seq_len, max(longest, DEFAULT_SEQ_LEN))

    @property
    def collate(self) -> Collate:
        return collate_packs if self.config.pack else self.collate_chats

    def read_row(self, fields: Fields) -> ChatRow:
        return ChatRow([read_conversation(fields)])

    def earlier_entry(self, selection: Selection) -> CacheEntry | None:
        """The entry that the last release built, unless it shows that its rows are now read otherwise."""
        config, tokenizer = self.config, self.tokenizer
        if config.encoding or any(kind_of(path) in SPREADSHEET_SUFFIXES for path in selection.paths):
            return None
        settings = [tokenizer.recipe_template, self.seq_len, config.overlong, config.split_chats, 2]
        if entry := find(config, "chat", [signature(selection.sources), tokenizer.identity(), *settings]):
            facts = entry.facts
            lost = {*facts["unread"], *facts["left_out"]} & {
                *QUESTIONS,
                "system",
                "user messages",
                "tool messages",
            }
            return None if lost or facts["counts"].get("empty") or not facts["replies_end"] else entry
        return None

    def write(self, some_rows: Iterator[list[tuple[Row, Any]]], chats: ChatWriter) -> dict[str, Any]:
        findings = chats.findings
        for rows in some_rows:
            for row, read in rows:
                if read.conversations[0].empty_replies:
                    findings.notes.add("an empty reply gets no loss.", row.where)
            for samples in chats.tokenized([chats.rendered(row, *read.conversations) for row, read in rows]):
                for place, chat in enumerate(self._fit(samples, findings.counts)):
                    if place:
                        chats.continue_row()
                    chats.append(chat)
        return chats.facts()

    def _fit(self, samples: list[AnyChat], counts: Counter[str]) -> Iterator[AnyChat]:
        """Cut or drop the samples that are longer than `seq_len`, and count them."""
        seq_len = self.seq_len
        counts.update(
            read=1, split=len(samples) > 1, added=max(0, len(samples) - 1), switched_off=not samples
        )
        for chat in samples:
            overlong, cut = len(chat.tokens) > seq_len, chat.cut(seq_len)
            if overlong and self.config.overlong == "drop":
                counts["too_long"] += 1
            elif not cut.in_reply[1:].any():
                counts["no_reply"] += 1
            else:
                counts["cut"] += overlong
                yield cut

    def report(self, key: str, facts: dict[str, Any]) -> dict[str, int]:
        counts = Counter(facts["counts"])
        read, seq_len = counts["read"], self.seq_len
        outcomes = {
            f"cut to {seq_len} tokens": counts["cut"],
            f"dropped for having more than {seq_len} tokens": counts["too_long"],
            f"dropped for having no reply in the first {seq_len} tokens": counts["no_reply"],
            "dropped for having no reply with a loss": counts["switched_off"],
        }
        losses = " and ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items() if count)
        advice = self.advice_on_length if counts["cut"] + counts["too_long"] + counts["no_reply"] else ""
        if read == 0:
            raise UserError(f"{key}: holds no chat.")
        if counts["kept"] == 0:
            raise UserError(f"{key}: none of its {read:,} chats is left: {losses}.{advice}")

        if counts["split"]:
            log.info(
                f"{key}: the chat template shortens earlier replies. To learn them whole, "
                f"data.split_chats made {counts['split'] + counts['added']:,} samples of "
                f"{counted(counts['split'], 'chat')}."
            )
        if losses:
            total = f"{read + counts['added']:,} samples" if counts["split"] else f"{read:,} chats"
            log.warning(f"{key}: of {total}, {losses}.{advice}")
        warn_of_findings(key, facts)
        if not facts["replies_end"]:
            log.warning(
                f"{key}: nothing ends a reply in data.chat_template, so the model does not learn to stop."
            )

        sizes = {"chats": read, "tokens": counts["tokens"], "tokens with a loss": counts["trained"]}
        cuts = {
            outcome: count
            for outcome, count in outcomes.items()
            if count or (self.config.seq_len and outcome.startswith("cut"))
        }
        return sizes | cuts
