"""The ways that datasets write a chat, read as one."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from shardtrain.data.formats.chat.messages import Message, decoded, read_message
from shardtrain.data.preparing.rows import Row

_TURNS = ("messages", "conversations", "conversation")
COLUMNS = (
    *("messages", "conversations", "instruction", "prompt", "conversation", "segments"),
    *("input", "context", "output", "response", "history", "completion", "label", "kto_tag"),
    *("system", "tools", "functions", "documents", "chat_template_kwargs"),
)

_ROW_ID = re.compile(r"(.*_)?(id|idx|uuid|index)|", re.IGNORECASE)


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    """For the template: `tools` and the like."""
    segments: list[tuple[str, bool]] = field(default_factory=list)
    """In place of messages: texts that no template renders, and whether each gets a loss."""
    is_completion: bool = False
    """Whether the segments still lack the tokenizer's BOS and EOS."""
    unread: list[str] = field(default_factory=list)
    """The row's fields that play no part."""


def read_conversation(row: Row) -> Conversation:
    fields = _Fields(row)
    verdict = fields.peek("label" if "completion" in fields else "kto_tag")
    if str(verdict).lower() == "false":
        raise row.error("the row is labelled as a bad reply, which `chat` would teach. Remove such rows.")

    if turns := next((name for name in _TURNS if name in fields), None):
        conversation = _with_settings(fields, _messages(fields, turns))
    elif "instruction" in fields:
        conversation = _with_settings(fields, _alpaca(fields))
    elif "prompt" in fields and "completion" in fields:
        conversation = _completion(fields)
    elif "segments" in fields:
        conversation = _segments(fields)
    else:
        raise row.error(
            "a chat needs 'messages', 'conversations', 'prompt' and 'completion', or 'instruction' and "
            f"'output'. This row has: {', '.join([*row.fields, *row.unread]) or 'nothing'}."
        )
    conversation.unread = [name for name in (*fields.untaken(), *row.unread) if not _ROW_ID.fullmatch(name)]
    return conversation


class _Fields:
    """A row's fields, in any case, with a record of those that were read."""

    def __init__(self, row: Row) -> None:
        self.row = row
        # A table gives every row every column, null where the row had none.
        self._left = {name: value for name, value in row.fields.items() if value is not None}
        self._spelling = {name.strip().lower(): name for name in self._left} | {
            name: name for name in self._left
        }

    def __contains__(self, name: str) -> bool:
        return name in self._spelling

    def peek(self, name: str) -> Any:
        return self._left.get(self._spelling.get(name, name))

    def take(self, name: str, default: Any = None) -> Any:
        return self._left.pop(self._spelling.get(name, name), default)

    def text(self, name: str, default: str | None = None) -> str:
        return self.row.string(name, self.take(name, default))

    def items(self, name: str, of: str) -> list[Any]:
        value = decoded(self.take(name) or [])
        if not isinstance(value, list):
            raise self.row.error(
                f"'{name}' must be a list of {of}, not {json.dumps(value, default=str):.60}."
            )
        return value

    def untaken(self) -> list[str]:
        return [name for name, value in self._left.items() if value not in ("", [], {})]


def _messages(fields: _Fields, name: str) -> list[Message]:
    turns = fields.items(name, "messages")
    return [read_message(fields.row, f"{name}[{index}]", turn) for index, turn in enumerate(turns)]


def _alpaca(fields: _Fields) -> list[Message]:
    pairs = fields.items("history", "[prompt, reply] pairs")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise fields.row.error("'history' must be a list of [prompt, reply] pairs.")
    prompt = "\n\n".join(
        filter(None, (fields.text(name, "") for name in ("instruction", "input", "context")))
    )
    reply = fields.text("response" if "response" in fields and "output" not in fields else "output")
    return [
        Message({"role": role, "content": fields.row.string("history", text)}, trained=role == "assistant")
        for pair in [*pairs, [prompt, reply]]
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _completion(fields: _Fields) -> Conversation:
    if isinstance(fields.peek("prompt"), str):
        segments = [(fields.text("prompt"), False), (fields.text("completion"), True)]
        return Conversation(segments=segments, is_completion=True)
    prompt = [Message(message.fields, trained=False) for message in _messages(fields, "prompt")]
    return _with_settings(fields, prompt + _messages(fields, "completion"))


def _segments(fields: _Fields) -> Conversation:
    segments = fields.items("segments", "objects")
    if not segments or not all(
        isinstance(part, dict) and isinstance(part.get("label"), bool) for part in segments
    ):
        raise fields.row.error("'segments' must be objects with a 'text', and a 'label' of true or false.")
    return Conversation(
        segments=[(fields.row.string("text", part.get("text")), part["label"]) for part in segments]
    )


def _with_settings(fields: _Fields, messages: list[Message]) -> Conversation:
    row = fields.row
    if not any(message.is_reply for message in messages):
        raise row.error("the chat has no reply from the assistant to learn from. Add one, or remove the row.")
    if fields.peek("system") and messages[0].role != "system":
        messages.insert(0, Message({"role": "system", "content": fields.text("system")}, trained=False))
    elif fields.peek("system") == messages[0].content:
        fields.take("system")

    variables = decoded(fields.take("chat_template_kwargs") or {})
    if not isinstance(variables, dict):
        raise row.error("'chat_template_kwargs' must be an object.")
    if tools := _tools(fields):
        variables["tools"] = tools
    if documents := fields.items("documents", "documents"):
        variables["documents"] = documents
    return Conversation(messages, variables)


def _tools(fields: _Fields) -> list[dict[str, Any]]:
    name = "tools" if fields.peek("tools") else "functions"
    as_templates_take_them = name == "tools" and isinstance(fields.peek(name), list)
    tools = [decoded(tool) for tool in fields.items(name, "JSON schemas")]
    if not all(isinstance(tool, dict) for tool in tools):
        raise fields.row.error(f"'{name}' must be a list of JSON schemas.")
    return [
        tool if as_templates_take_them or "function" in tool else {"type": "function", "function": tool}
        for tool in tools
    ]
