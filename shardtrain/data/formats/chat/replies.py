"""Rendering a chat, and finding the assistant's replies in the result."""

import re
from os.path import commonprefix
from typing import Any

from shardtrain.data.formats.chat.conversations import Message
from shardtrain.data.preparing.tokenizer import Tokenizer

Span = tuple[int, int]

_MARK = "\ufdd0"  # Unicode sets it aside for a program's own use
_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(?:end)?generation\s*([-+]?)%\}")


def render_chat(tokenizer: Tokenizer, messages: list[Message], tools: Any) -> tuple[str, list[Span]]:
    """The chat as text, and the spans of it to learn: each reply with whatever ends its turn."""
    template, tags = _GENERATION_TAG.subn(
        rf"{{%\1 if true %}}{_MARK}{{% endif \2%}}", tokenizer.chat_template
    )
    text = tokenizer.render(template, messages, tools)
    if tags:
        return _between_marks(text)

    # Most templates do not say where a reply is, and some render a turn differently once another follows it.
    # So each reply is swapped for a mark, and what surrounds the mark surrounds the reply.
    spans = []
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        so_far, later = [*messages[:index], message | {"content": _MARK}], messages[index + 1 :]
        before, found, after = tokenizer.render(template, so_far + later, tools).partition(_MARK)
        if not found:
            raise ValueError("it leaves a reply's content out; mark what to learn with {% generation %}")
        end_of_turn = tokenizer.render(template, so_far, tools).partition(_MARK)[2] if later else after
        later_turns = len(after) - _shared_length(after, end_of_turn)
        spans.append((_shared_length(text, before), len(text) - later_turns))
    return text, spans


def _between_marks(marked: str) -> tuple[str, list[Span]]:
    edges = [mark.start() - earlier for earlier, mark in enumerate(re.finditer(_MARK, marked))]
    return marked.replace(_MARK, ""), list(zip(edges[::2], edges[1::2], strict=True))


def _shared_length(text: str, prefix: str) -> int:
    return len(prefix if text.startswith(prefix) else commonprefix([text, prefix]))  # noqa: RUF071 (not paths)
