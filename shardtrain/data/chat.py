"""The `chat` format: conversations, with the loss on the replies only."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from shardtrain.config.schema.data import DataConfig, Files
from shardtrain.data.cache import ArrayFile, Writer, cached
from shardtrain.data.conversations import COLUMNS, messages_of
from shardtrain.data.files import find_sources, signature, total_bytes
from shardtrain.data.progress import progress
from shardtrain.data.replies import Span, render_chat
from shardtrain.data.rows import ROW_SUFFIXES, Row, read_rows
from shardtrain.data.samples import Corpus
from shardtrain.data.tokenizer import Tokenizer
from shardtrain.errors import ShardtrainError, UserError
from shardtrain.terminal import log

NO_LOSS = -100
_CHATS_AT_ONCE = 256


class Chat(NamedTuple):
    tokens: np.ndarray
    in_reply: np.ndarray


@dataclass(frozen=True)
class Chats:
    tokens: ArrayFile
    in_reply: ArrayFile
    edges: ArrayFile

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, index: int) -> Chat:
        span = slice(self.edges[index], self.edges[index + 1])
        return Chat(self.tokens[span], self.in_reply[span])


def open_chat_corpus(files: Files, key: str, config: DataConfig, tokenizer: Tokenizer) -> Corpus:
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

    inputs = [signature(sources), tokenizer.identity(), config.chat_template, config.seq_len, config.overlong]
    entry = cached(config, "chat", inputs, build)
    _report(key, config.seq_len, **entry.facts["counts"])
    return Corpus(
        Chats(**entry.arrays), entry.digest, entry.facts["vocab_size"], entry.facts["largest_token"]
    )


def collate_chats(chats: list[Chat]) -> dict[str, torch.Tensor]:
    batch = collate_packs([[chat] for chat in chats])
    del batch["position_ids"]
    return batch


def collate_packs(packs: list[list[Chat]]) -> dict[str, torch.Tensor]:
    shape = len(packs), max(sum(len(chat.tokens) for chat in pack) for pack in packs)
    input_ids, position_ids = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    targets = np.full(shape, NO_LOSS, np.int64)
    for row, pack in enumerate(packs):
        end = 0
        for tokens, in_reply in pack:
            start, end = end, end + len(tokens)
            input_ids[row, start:end] = tokens
            position_ids[row, start:end] = np.arange(len(tokens))
            np.copyto(targets[row, start : end - 1], tokens[1:], where=in_reply[1:])
        position_ids[row, end:] = np.arange(shape[1] - end)
    return {
        "input_ids": torch.from_numpy(input_ids),
        "targets": torch.from_numpy(targets),
        "scored": torch.from_numpy(np.flatnonzero(targets != NO_LOSS)),
        "position_ids": torch.from_numpy(position_ids),
    }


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
