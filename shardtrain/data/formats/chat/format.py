"""From files of conversations to a corpus of tokenized chats."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import Subset

from shardtrain.config.problems import counted
from shardtrain.data.formats.base import Format
from shardtrain.data.formats.chat.conversations import COLUMNS, read_conversation
from shardtrain.data.formats.chat.packing import pack
from shardtrain.data.formats.chat.rendering import Renderer, Text
from shardtrain.data.formats.chat.replies import UnfitTemplate
from shardtrain.data.formats.chat.samples import Chat, Chats, collate_chats, collate_packs
from shardtrain.data.preparing.cache import Writer, cached
from shardtrain.data.preparing.files import Selection, signature
from shardtrain.data.preparing.rows import ROW_SUFFIXES, Row, rows_to_tokenize, some_fields
from shardtrain.data.samples import Collate, Corpus, Samples
from shardtrain.errors import ShardtrainError, UserError
from shardtrain.terminal import log

# Raise it whenever a row would give other tokens or another loss, so that no older entry is taken for it.
_REVISION = 2
_CHATS_AT_ONCE = 256


@dataclass
class Findings:
    counts: Counter[str] = field(default_factory=Counter)
    unread: dict[str, tuple[int, str]] = field(default_factory=dict)
    """For each field that is not read: in how many rows, and the first of them."""
    left_out: dict[str, tuple[int, str]] = field(default_factory=dict)
    """The same, for what the template does not render."""


class ChatFormat(Format):
    suffixes = ROW_SUFFIXES
    tokenizes = ragged = True

    def open(self, selection: Selection) -> Corpus:
        config, tokenizer = self.config, self.tokenizer
        settings = [tokenizer.recipe_template, config.seq_len, config.overlong, config.split_chats, _REVISION]
        inputs = [signature(selection.sources), tokenizer.identity(), *settings]
        entry = cached(config, "chat", inputs, partial(self._build, selection))
        facts = entry.facts
        counts = _report(selection.key, config.seq_len, facts)
        return Corpus(
            Chats(**entry.arrays),
            entry.digest,
            facts["vocab_size"],
            facts["largest_token"],
            counts,
            tuple(facts["stop_tokens"]),
        )

    def hold_out(self, samples: Samples, fraction: float) -> tuple[Samples, Samples]:
        """The samples of one chat stay together, since a later one holds the replies of the earlier."""
        assert isinstance(samples, Chats)
        if samples.continuations is None:
            return super().hold_out(samples, fraction)
        starts_chat = np.ones(len(samples), bool)
        starts_chat[samples.continuations[:]] = False
        chat_of = np.cumsum(starts_chat) - 1
        _, chats = super().hold_out(range(chat_of[-1] + 1), fraction)
        held_out = np.isin(chat_of, [chats[index] for index in range(len(chats))])
        whole: Any = samples
        return Subset(whole, np.flatnonzero(~held_out).tolist()), Subset(
            whole, np.flatnonzero(held_out).tolist()
        )

    def packed(self, samples: Samples, identity: Any) -> Samples:
        return pack(samples, identity, self.config) if self.config.pack else samples

    @property
    def collate(self) -> Collate:
        return collate_packs if self.config.pack else collate_chats

    def _build(self, selection: Selection, writer: Writer) -> dict[str, Any]:
        renderer, findings = Renderer(self.tokenizer, self.config.split_chats), Findings()
        counts, largest = findings.counts, 0
        writer.append("edges", np.array([0]))
        with rows_to_tokenize(selection, COLUMNS) as rows:
            for samples in self._tokenize(render_row(row, renderer, findings) for row in rows):
                for place, (tokens, in_reply) in enumerate(self._fit(samples, counts)):
                    if place:
                        writer.append("continuations", np.array([counts["kept"]]))
                    counts.update(kept=1, tokens=len(tokens), trained=int(np.count_nonzero(in_reply[1:])))
                    largest = int(tokens.max(initial=largest))
                    writer.append("tokens", tokens)
                    writer.append("in_reply", in_reply)
                    writer.append("edges", np.array([counts["tokens"]]))
        return {
            "counts": counts,
            "unread": findings.unread,
            "left_out": findings.left_out,
            "replies_end": renderer.replies_end(),
            "stop_tokens": renderer.stop_tokens(),
            "vocab_size": self.tokenizer.vocab_size,
            "largest_token": largest,
        }

    def _tokenize(self, chats: Iterator[list[Text]]) -> Iterator[list[Chat]]:
        while some := list(islice(chats, _CHATS_AT_ONCE)):
            texts = [text for chat in some for text, _ in chat]
            encoded = iter(self.tokenizer.encode_with_ends(texts) if texts else [])
            for chat in some:
                yield [with_loss(text, *next(encoded)) for text in chat]

    def _fit(self, samples: list[Chat], counts: Counter[str]) -> Iterator[Chat]:
        """Cut or drop the samples that are longer than `seq_len`, and count them."""
        seq_len = self.config.seq_len
        counts.update(
            read=1, split=len(samples) > 1, added=max(0, len(samples) - 1), switched_off=not samples
        )
        for tokens, in_reply in samples:
            overlong = len(tokens) > seq_len
            if overlong and self.config.overlong == "drop":
                counts["too_long"] += 1
            elif not in_reply[1:seq_len].any():
                counts["no_reply"] += 1
            else:
                counts["cut"] += overlong
                yield Chat(tokens[:seq_len], in_reply[:seq_len])


def render_row(row: Row, renderer: Renderer, findings: Findings) -> list[Text]:
    try:
        conversation = read_conversation(row)
    except RecursionError:
        raise row.error("the row is nested too deeply to be read. Correct or remove it.") from None
    try:
        texts, left_out = renderer.render(conversation)
    except ShardtrainError:
        raise
    except UnfitTemplate as error:
        raise row.error(f"the chat template does not suit this chat: {error}.") from None
    except Exception as error:  # a template is a program, and can raise anything
        raise row.error(f"the chat template fails on this chat: {type(error).__name__}: {error}") from error
    findings.counts["empty"] += sum(message.is_empty_reply for message in conversation.messages)
    for text, _ in texts:
        row.string("the chat", text)
    for tally, names in ((findings.unread, conversation.unread), (findings.left_out, sorted(left_out))):
        for name in names:
            count, first = tally.get(name, (0, row.where))
            tally[name] = count + 1, first
    return texts


def with_loss(text: Text, tokens: np.ndarray, ends: np.ndarray) -> Chat:
    in_reply = np.zeros(len(tokens), bool)
    # By where a token ends, since a reply's first word often takes in the space before it.
    for start, stop in text.trained:
        in_reply |= (start < ends) & (ends <= stop)
    return Chat(tokens, in_reply)


def _report(key: str, seq_len: int, facts: dict[str, Any]) -> dict[str, int]:
    """Tell the user what is not trained on, and return the counts under names for people."""
    counts = Counter(facts["counts"])
    read = counts["read"]
    outcomes = {
        f"cut to {seq_len} tokens": counts["cut"],
        f"dropped for having more than {seq_len} tokens": counts["too_long"],
        f"dropped for having no reply in the first {seq_len} tokens": counts["no_reply"],
        "dropped for having the loss of every reply switched off": counts["switched_off"],
    }
    losses = " and ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items() if count)
    too_short = counts["cut"] + counts["too_long"] + counts["no_reply"] > 0
    if read == 0:
        raise UserError(f"{key}: holds no chat.")
    if counts["kept"] == 0:
        raise UserError(
            f"{key}: none of its {read:,} chats is left: {losses}.{' Raise data.seq_len.' * too_short}"
        )

    if counts["split"]:
        log.info(
            f"{key}: the chat template shortens earlier replies. To learn them whole, data.split_chats made "
            f"{counts['split'] + counts['added']:,} samples of {counted(counts['split'], 'chat')}."
        )
    if losses:
        total = f"{read + counts['added']:,} samples" if counts["split"] else f"{read:,} chats"
        log.warning(f"{key}: of {total}, {losses}.{' A larger data.seq_len keeps more.' * too_short}")
    warn_of_findings(key, facts)
    if counts["empty"]:
        log.warning(
            f"{key}: {counts['empty']:,} of the replies are empty, and teach the model to say nothing."
        )
    if not facts["replies_end"]:
        log.warning(f"{key}: nothing ends a reply in the chat template, so the model does not learn to stop.")

    sizes = {"chats": read, "tokens": counts["tokens"], "tokens with a loss": counts["trained"]}
    cuts = {outcome: count for outcome, count in outcomes.items() if count or outcome.startswith("cut")}
    return sizes | cuts


def warn_of_findings(key: str, facts: dict[str, Any]) -> None:
    if unread := list(facts["unread"].items()):
        names = some_fields([f"'{name}' ({counted(count, 'row')})" for name, (count, _) in unread])
        log.warning(f"{key}: these fields are not trained on: {names}. The first is at {unread[0][1][1]}.")
    for what, (count, first) in facts["left_out"].items():
        log.warning(
            f"{key}: the chat template leaves out {what} in {counted(count, 'chat')}, first at {first}."
        )
