"""From conversations to stored tokens, for `chat` and `preferences` alike."""

from typing import Any

import numpy as np

from shardtrain.data.formats.chat.conversations import Conversation
from shardtrain.data.formats.chat.rendering import Renderer, Text
from shardtrain.data.formats.chat.replies import UnfitTemplate
from shardtrain.data.formats.chat.samples import AnyChat, Chat
from shardtrain.data.formats.findings import Findings
from shardtrain.data.preparing.cache import Writer
from shardtrain.data.preparing.row import Row
from shardtrain.data.preparing.tokenizer import Tokenizer, enough_of
from shardtrain.errors import ShardtrainError


class ChatWriter:
    """Renders and tokenizes conversations, and stores the chosen samples as `Chats` reads them."""

    def __init__(self, writer: Writer, tokenizer: Tokenizer, seq_len: int, renderer: Renderer) -> None:
        self._writer, self._tokenizer, self._seq_len = writer, tokenizer, seq_len
        self._renderer, self._largest = renderer, 0
        self.findings = Findings()
        writer.append("edges", np.array([0]))

    def rendered(self, row: Row, *conversations: Conversation) -> list[Text]:
        texts, left_out = [], set()
        for conversation in conversations:
            try:
                own, omitted = self._renderer.render(conversation)
            except ShardtrainError:
                raise
            except UnfitTemplate as error:
                raise row.error(f"the chat template does not suit this chat: {error}.") from None
            except Exception as error:  # a template is a program, and can raise anything
                problem = f"{type(error).__name__}: {error}"
                raise row.error(f"the chat template fails on this chat: {problem}") from error
            texts += own
            left_out |= omitted
        for text in texts:
            row.string("the chat", text.text)
        for what in sorted(left_out):
            self.findings.left_out.add(what, row.where)
        return texts

    def tokenized(self, rows: list[list[Text]]) -> list[list[AnyChat]]:
        """Each row's samples. One that is longer than `seq_len` may lack its end."""
        parts = [enough_of(text.text, self._seq_len, self._tokenizer) for texts in rows for text in texts]
        encoded = iter(self._tokenizer.encode_with_ends(parts) if parts else [])
        return [[self._sample(text, *next(encoded)) for text in texts] for texts in rows]

    def append(self, chat: AnyChat) -> None:
        counts, tokens, in_reply = self.findings.counts, chat.tokens, chat.in_reply
        counts.update(kept=1, tokens=len(tokens), trained=int(np.count_nonzero(in_reply[1:])))
        self._largest = int(tokens.max(initial=self._largest))
        self._writer.append("tokens", tokens)
        self._writer.append("in_reply", in_reply)
        self._writer.append("edges", np.array([counts["tokens"]]))

    def continue_row(self) -> None:
        """The next sample is of the same row as the last."""
        self._writer.append("continuations", np.array([self.findings.counts["kept"]]))

    def facts(self) -> dict[str, Any]:
        return vars(self.findings) | {
            "replies_end": self._renderer.replies_end(),
            "stop_tokens": self._renderer.stop_tokens(),
            "vocab_size": self._tokenizer.vocab_size,
            "largest_token": self._largest,
        }

    def _sample(self, text: Text, tokens: np.ndarray, ends: np.ndarray) -> AnyChat:
        in_reply = np.zeros(len(tokens), bool)
        # By where a token ends, since a reply's first word often takes in the space before it.
        for start, stop in text.trained:
            in_reply |= (start < ends) & (ends <= stop)
        return Chat(tokens, in_reply)
