"""The ways that datasets write a preference, read as two rows of the `chat` format."""

import json
import re
from os.path import commonprefix
from typing import Any

from shardtrain.data.formats.chat.messages import Message, decoded, read_message
from shardtrain.data.preparing.rows import Row

SIDES = ("chosen", "rejected")
_EARLIER_TURNS = ("prompt", "messages", "conversations")
_QUESTION_PARTS = ("question", "instruction", "input")
_SETTINGS = ("system", "tools", "functions", "documents", "chat_template_kwargs")
_PRINTED_MESSAGES = re.compile(
    r"\[?\{'(role|content|from|value)': .*'(role|content|from|value)': ", re.DOTALL
)
COLUMNS = (*SIDES, *_EARLIER_TURNS, *_QUESTION_PARTS, *_SETTINGS)


def as_chat_rows(row: Row) -> list[Row]:
    """The chosen reply and the rejected one, each as a `prompt` and a `completion`."""
    fields = {name.strip().lower(): value for name, value in row.fields.items() if value is not None}
    if not all(side in fields for side in SIDES):
        raise row.error(
            "a preference needs 'chosen' and 'rejected', and may have a 'prompt'. "
            f"This row has: {', '.join([*fields, *row.unread]) or 'nothing'}."
        )
    replies = [_turns_or_text(row, side, fields.pop(side)) for side in SIDES]
    if isinstance(replies[0], str) != isinstance(replies[1], str):
        raise row.error("'chosen' and 'rejected' must both be text, or both be lists of messages.")
    prompt, replies = (_of_texts if isinstance(replies[0], str) else _of_chats)(row, fields, replies)
    settings = {name: fields.pop(name) for name in _SETTINGS if name in fields}
    unread = (*(name for name, value in fields.items() if value not in ("", [], {})), *row.unread)
    return [Row(row.where, settings | {"prompt": prompt, "completion": reply}, unread) for reply in replies]


def _of_texts(row: Row, fields: dict[str, Any], replies: list[Any]) -> tuple[Any, list[Any]]:
    if prompt := _take_prompt(row, fields):
        is_chat = not isinstance(prompt, str)
        return prompt, [[{"role": "assistant", "content": text}] if is_chat else text for text in replies]
    # A word that the two only begin alike belongs to the replies.
    prompt = re.sub(r" ?\S*\Z", "", commonprefix(replies))  # noqa: RUF071 (not paths)
    return prompt, [text.removeprefix(prompt) for text in replies]


def _of_chats(row: Row, fields: dict[str, Any], replies: list[Any]) -> tuple[Any, list[Any]]:
    chosen, rejected = (_read(row, side, turns) for side, turns in zip(SIDES, replies, strict=True))
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    for side, messages in zip(SIDES, (chosen, rejected), strict=True):
        if not messages[shared].is_reply:
            raise row.error(
                f"'{side}[{shared}]' is the {messages[shared].role}'s message. 'chosen' and 'rejected' must "
                "have one prompt, and part at a reply from the assistant."
            )
        if any(m.parts is not None or m.trained != m.is_reply for m in messages[shared:]):
            raise row.error(f"'{side}' switches a message's loss, and dpo scores whole replies. Remove that.")
    if chosen[0].is_reply and (prompt := _take_prompt(row, fields)):
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt, replies
    if not shared:
        raise row.error("the replies have no prompt. Give 'prompt', or begin both with the user's message.")

    # Whole chats often come with a copy of their prompt. One that says more would be lost.
    copy = _turns_or_text(row, "prompt", fields.pop("prompt", None) or "")
    copies = [copy] if isinstance(copy, str) else [message.content for message in _read(row, "prompt", copy)]
    if not all(any(text.strip() in message.content for message in chosen[:shared]) for text in copies):
        raise row.error("'chosen' and 'rejected' are whole chats, and 'prompt' is not theirs. Remove it.")
    if decoded(fields.get("messages")) == replies[0]:
        del fields["messages"]
    return replies[0][:shared], [turns[shared:] for turns in replies]


def _take_prompt(row: Row, fields: dict[str, Any]) -> str | list[Any]:
    """Text or messages; empty if the row has neither."""
    if name := next((name for name in _EARLIER_TURNS if fields.get(name)), None):
        prompt = _turns_or_text(row, name, fields.pop(name))
        if not isinstance(prompt, str):
            _read(row, name, prompt)
        return prompt
    parts = [row.string(name, fields.pop(name)) for name in _QUESTION_PARTS if fields.get(name)]
    return [{"role": "user", "content": "\n\n".join(parts)}] if parts else ""


def _turns_or_text(row: Row, name: str, value: Any) -> str | list[Any]:
    turns = decoded(value)
    turns = turns if isinstance(turns, list) else [turns]
    if turns and all(isinstance(turn, dict) and {"role", "from"} & turn.keys() for turn in turns):
        return turns
    if not isinstance(value, str):
        raise row.error(
            f"'{name}' must be text, or a list of messages with 'role' and 'content', "
            f"not {json.dumps(value, default=str):.60}."
        )
    if _PRINTED_MESSAGES.match(value):
        raise row.error(f"'{name}' holds messages as Python prints them. Write them as JSON.")
    return row.string(name, value)


def _read(row: Row, name: str, turns: list[Any]) -> list[Message]:
    return [read_message(row, f"{name}[{index}]", turn) for index, turn in enumerate(turns)]
