"""The ways that datasets write a preference, read as two conversations."""

from os.path import commonprefix
from typing import NamedTuple

from shardtrain.data.formats.chat.conversations import (
    IMAGE_COLUMNS,
    SETTINGS,
    TURNS,
    Conversation,
    continued,
    said,
    text_or_messages,
)
from shardtrain.data.formats.chat.messages import Message
from shardtrain.data.formats.fields import PROMPT_PARTS, Fields, decoded

SIDES = ("chosen", "rejected")
COLUMNS = (*SIDES, "prompt", *TURNS, *PROMPT_PARTS, *SETTINGS, *IMAGE_COLUMNS)


class Preference(NamedTuple):
    conversations: list[Conversation]  # one for each of `SIDES`
    is_implicit: bool | None
    """For replies that are text: whether the prompt is what they begin with."""


def read_preference(fields: Fields) -> Preference:
    row = fields.row
    if not all(side in fields for side in SIDES):
        raise row.error(
            "a preference needs 'chosen' and 'rejected', and may have a 'prompt'. "
            f"This row has: {fields.names()}."
        )
    chosen, rejected = (text_or_messages(fields, side) for side in SIDES)
    prompt: str | list[Message]
    is_implicit = None
    if isinstance(chosen, str) and isinstance(rejected, str):
        prompt = _take_prompt(fields)
        if is_implicit := not prompt and "prompt" not in fields:
            prompt = _shared_words(chosen, rejected)
            chosen, rejected = chosen.removeprefix(prompt), rejected.removeprefix(prompt)
    elif isinstance(chosen, str) or isinstance(rejected, str):
        raise row.error("'chosen' and 'rejected' must both be text, or both be lists of messages.")
    else:
        prompt, shared = _of_chats(fields, chosen, rejected)
        chosen, rejected = chosen[shared:], rejected[shared:]
    if not prompt:
        raise row.error(
            "the replies have no prompt. Fill in 'prompt', or begin both with it. "
            f"This row has: {fields.names()}."
        )
    if any(
        reply.is_empty_reply for reply in ([said("assistant", chosen)] if isinstance(chosen, str) else chosen)
    ):
        raise row.error(
            "the chosen reply is empty, which would teach the model to say nothing. "
            "Fill it in, or remove the row."
        )
    return Preference([continued(fields, prompt, reply) for reply in (chosen, rejected)], is_implicit)


def _shared_words(one: str, other: str) -> str:
    """A word that the two only begin alike belongs to the replies, with the space before it."""
    shared = commonprefix([one, other])  # noqa: RUF071 (not paths)
    last_word = shared.rsplit(maxsplit=1)[-1] if shared[-1:].strip() else ""
    return shared.removesuffix(last_word).removesuffix(" ")


def _of_chats(
    fields: Fields, chosen: list[Message], rejected: list[Message]
) -> tuple[str | list[Message], int]:
    """The prompt, and how many of the replies' first messages are that."""
    row, shared = fields.row, 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared].is_like(rejected[shared]):
        shared += 1
    for side, messages in zip(SIDES, (chosen, rejected), strict=True):
        if not messages[shared].is_reply:
            raise row.error(
                f"'{side}[{shared}]' is the {messages[shared].role}'s message. 'chosen' and 'rejected' must "
                "have one prompt, and part at a reply from the assistant."
            )
        if any(m.parts is not None or m.trained != m.is_reply for m in messages[shared:]):
            raise row.error(f"'{side}' switches a message's loss, and dpo scores whole replies. Remove that.")
    if chosen[0].is_reply and (prompt := _take_prompt(fields)):
        return prompt, 0

    # Whole chats often come with a copy of their prompt. One that says more would be lost.
    if shared and fields.peek("prompt"):
        copy = text_or_messages(fields, "prompt")
        copies = [copy] if isinstance(copy, str) else [message.content for message in copy]
        if not all(any(text.strip() in message.content for message in chosen[:shared]) for text in copies):
            raise row.error("'chosen' and 'rejected' are whole chats, and 'prompt' is not theirs. Remove it.")
    if decoded(fields.peek("messages")) == decoded(fields.peek("chosen")):
        fields.take("messages")
    return chosen[:shared], shared


def _take_prompt(fields: Fields) -> str | list[Message]:
    """Empty if the row has none."""
    for name in filter(fields.peek, ("prompt", *TURNS)):
        if not isinstance(prompt := text_or_messages(fields, name), str) or prompt.strip():
            return prompt
    return [said("user", fields.prompt())] if any(map(fields.peek, PROMPT_PARTS)) else ""
