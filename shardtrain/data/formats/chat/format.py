"""From files of conversations to a corpus of tokenized chats."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from shardtrain.config.schema.data import DataConfig, Files
from shardtrain.data.formats.base import Format
from shardtrain.data.formats.chat.conversations import COLUMNS, messages_of
from shardtrain.data.formats.chat.packing import pack
from shardtrain.data.formats.chat.replies import Span, render_chat
from shardtrain.data.formats.chat.samples import Chat, Chats, collate_chats, collate_packs
from shardtrain.data.preparing.cache import Writer, cached
from shardtrain.data.preparing.files import find_sources, signature, total_bytes
from shardtrain.data.preparing.progress import progress
from shardtrain.data.preparing.rows import ROW_SUFFIXES, Row, read_rows
from shardtrain.data.preparing.tokenizer import Tokenizer
from shardtrain.data.samples import Collate, Corpus, Samples
from shardtrain.errors import ShardtrainError, UserError
from shardtrain.terminal import log

_CHATS_AT_ONCE = 256


class ChatFormat(Format):
    def open(self, files: Files, key: str) -> Corpus:
        config, tokenizer = self.config, self.tokenizer
        sources = find_sources(files, key, ROW_SUFFIXES)

        def build(writer: Writer) -> dict[str, Any]:
            counts = {"read": 0, "cut": 0, "too_long": 0, "no_reply": 0}
            stored, largest = 0, 0
            writer.append("edges", np.array([stored]))
            with progress(f"Tokenizing {key}", total_bytes(sources)) as advance:
                rows = (row for source in sources for row in read_rows(source, COLUMNS, advance))
                for chat in _fit(_tokenize(rows, tokenizer), config, counts):
                    stored, largest = stored + len(chat.tokens), int(chat.tokens.max(initial=largest))
                    writer.append("tokens", chat.tokens)
                    writer.append("in_reply", chat.in_reply)
                    writer.append("edges", np.array([stored]))
            return {"counts": counts, "vocab_size": tokenizer.vocab_size, "largest_token": largest}

        inputs = [
            signature(sources),
            tokenizer.identity(),
            config.chat_template,
            config.seq_len,
            config.overlong,
        ]
        entry = cached(config, "chat", inputs, build)
        _report(key, config.seq_len, **entry.facts["counts"])
        return Corpus(
            Chats(**entry.arrays), entry.digest, entry.facts["vocab_size"], entry.facts["largest_token"]
        )

    def packed(self, samples: Samples, identity: Any) -> Samples:
        return pack(samples, identity, self.config) if self.config.pack else samples

    @property
    def collate(self) -> Collate:
        return collate_packs if self.config.pack else collate_chats


def _tokenize(rows: Iterator[Row], tokenizer: Tokenizer) -> Iterator[Chat]:
    while rendered := [_render(row, tokenizer) for row in islice(rows, _CHATS_AT_ONCE)]:
        encoded = tokenizer.encode_with_ends([text for text, _ in rendered])
        for (tokens, ends), (_, replies) in zip(encoded, rendered, strict=True):
            in_reply = np.zeros(len(tokens), bool)
            # By where a token ends, since a reply's first word often takes in the space before it.
            for start, stop in replies:
                in_reply |= (start < ends) & (ends <= stop)
            yield Chat(tokens, in_reply)


def _render(row: Row, tokenizer: Tokenizer) -> tuple[str, list[Span]]:
    messages = messages_of(row)
    try:
        return render_chat(tokenizer, messages, row.fields.get("tools") or None)
    except ShardtrainError:
        raise
    except Exception as error:  # a template is a program, and can raise anything
        raise row.error(f"the chat template fails on this chat: {type(error).__name__}: {error}") from error


def _fit(chats: Iterator[Chat], config: DataConfig, counts: dict[str, int]) -> Iterator[Chat]:
    """Cut or drop the chats that are longer than `seq_len`, and count them."""
    for tokens, in_reply in chats:
        counts["read"] += 1
        overlong = len(tokens) > config.seq_len
        if overlong and config.overlong == "drop":
            counts["too_long"] += 1
        elif not in_reply[1 : config.seq_len].any():
            counts["no_reply"] += 1
        else:
            counts["cut"] += overlong
            yield Chat(tokens[: config.seq_len], in_reply[: config.seq_len])


def _report(key: str, seq_len: int, read: int, cut: int, too_long: int, no_reply: int) -> None:
    outcomes = {
        f"cut to {seq_len} tokens": cut,
        f"dropped for having more than {seq_len} tokens": too_long,
        f"dropped for having no reply in the first {seq_len} tokens": no_reply,
    }
    losses = " and ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items() if count)
    if read == 0:
        raise UserError(f"{key}: holds no chat.")
    if read == too_long + no_reply:
        raise UserError(f"{key}: none of its {read:,} chats is left: {losses}. Raise data.seq_len.")
    if losses:
        log.warning(f"{key}: of {read:,} chats, {losses}. A larger data.seq_len keeps more.")
