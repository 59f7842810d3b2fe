"""The ways that datasets write a chat, read as one."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from shardtrain.data.formats.chat.messages import Message, read_message
from shardtrain.data.formats.fields import ANSWERS, PROMPT_PARTS, QUESTIONS, Fields, decoded

TURNS = ("messages", "conversations", "conversation")
SETTINGS = ("system", "tools", "functions", "documents", "chat_template_kwargs")
IMAGE_COLUMNS = ("images", "image")
COLUMNS = (
    *("messages", "conversations", "instruction", "prompt", "conversation", "segments"),
    *(*PROMPT_PARTS, *ANSWERS, "history", "completion", "label", "kto_tag", *SETTINGS, *IMAGE_COLUMNS),
)

_PRINTED_MESSAGES = re.compile(
    r"\[?\{'(role|content|from|value)': .*'(role|content|from|value)': ", re.DOTALL
)


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    """For the template: `tools` and the like."""
    segments: list[tuple[str, bool]] = field(default_factory=list)
    """In place of messages: texts that no template renders, and whether each gets a loss."""
    is_completion: bool = False
    """Whether the segments still lack the tokenizer's BOS and EOS."""
    empty_replies: int = 0
    """They get no loss, which would teach the model to say nothing."""
    images: list[Any] = field(default_factory=list)
    """One for each `IMAGE` in the messages, once `place_images` has found them."""


def read_conversation(fields: Fields) -> Conversation:
    verdict = fields.peek("label" if "completion" in fields else "kto_tag")
    if str(verdict).lower() == "false":
        raise fields.row.error(
            "the row is labelled as a bad reply, which `chat` would teach. Remove such rows."
        )
    if turns := fields.first_of(*TURNS):
        conversation = with_settings(fields, read_messages(fields, turns))
    elif "prompt" in fields and "completion" in fields and "instruction" not in fields:
        conversation = _completion(fields)
    elif "segments" in fields and "instruction" not in fields:
        conversation = _segments(fields)
    elif "instruction" in fields or (
        fields.first_of(*QUESTIONS, "input", "prompt") and fields.first_of(*ANSWERS)
    ):
        conversation = with_settings(fields, _exchanges(fields))
    else:
        raise fields.row.error(
            "a chat needs 'messages', 'conversations', 'prompt' and 'completion', or 'instruction' and "
            f"'output'. This row has: {fields.names()}."
        )
    return _without_empty_replies(conversation)


def read_messages(fields: Fields, name: str) -> list[Message]:
    turns = fields.items(name, "messages")
    return [read_message(fields.row, f"{name}[{index}]", turn) for index, turn in enumerate(turns)]


def said(role: str, text: str) -> Message:
    return Message({"role": role, "content": text}, trained=role == "assistant")


def continued(fields: Fields, prompt: str | list[Message], reply: str | list[Message]) -> Conversation:
    """A prompt, and the reply that gets the loss. Two texts are joined as they are, unless the row has
    something that only a template can render."""
    if isinstance(prompt, str) and isinstance(reply, str) and not fields.first_of(*SETTINGS):
        return Conversation(segments=[(prompt, False), (reply, True)], is_completion=True)
    earlier = [said("user", prompt)] if isinstance(prompt, str) else prompt
    later = [said("assistant", reply)] if isinstance(reply, str) else reply
    return with_settings(fields, [message.without_loss() for message in earlier] + later)


def _exchanges(fields: Fields) -> list[Message]:
    """Alpaca's form, and its kin."""
    pairs = fields.items("history", "[prompt, reply] pairs")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise fields.row.error("'history' must be a list of [prompt, reply] pairs.")
    asks_in_parts = fields.first_of(*QUESTIONS) or "prompt" not in fields
    prompt = fields.prompt() if asks_in_parts else fields.prompt(("prompt", "input", "context"))
    return [
        said(role, fields.row.string("history", text))
        for pair in [*pairs, [prompt, fields.text(fields.first_of(*ANSWERS) or "output")]]
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _completion(fields: Fields) -> Conversation:
    prompt = text_or_messages(fields, "prompt")
    if isinstance(prompt, str) and isinstance(fields.peek("completion"), str):
        return continued(fields, prompt, fields.text("completion"))  # which may well be JSON to learn
    return continued(fields, prompt, text_or_messages(fields, "completion"))


def _without_empty_replies(conversation: Conversation) -> Conversation:
    messages, segments = conversation.messages, conversation.segments
    if conversation.is_completion and not segments[1][0].strip():
        return Conversation(empty_replies=1)
    for index, message in enumerate(messages):
        if message.is_empty_reply:
            messages[index] = message.without_loss()
            conversation.empty_replies += 1
    return conversation


def text_or_messages(fields: Fields, name: str) -> str | list[Message]:
    """A table holds messages as JSON text."""
    row, value = fields.row, fields.take(name)
    turns = decoded(value)
    turns = turns if isinstance(turns, list) else [turns]
    if turns and all(
        isinstance(turn, dict) and {"role", "from"} & turn.keys() for turn in map(decoded, turns)
    ):
        return [read_message(row, f"{name}[{index}]", turn) for index, turn in enumerate(turns)]
    if isinstance(value, list | dict):
        raise row.error(
            f"'{name}' must be text, or a list of messages with 'role' and 'content', "
            f"not {json.dumps(value, default=str):.60}."
        )
    if _PRINTED_MESSAGES.match(text := row.string(name, value)):
        raise row.error(f"'{name}' holds messages as Python prints them. Write them as JSON.")
    return text


def _segments(fields: Fields) -> Conversation:
    segments = fields.items("segments", "objects")
    if not segments or not all(
        isinstance(part, dict) and isinstance(part.get("label"), bool) for part in segments
    ):
        raise fields.row.error("'segments' must be objects with a 'text', and a 'label' of true or false.")
    return Conversation(
        segments=[(fields.row.string("text", part.get("text")), part["label"]) for part in segments]
    )


def with_settings(fields: Fields, messages: list[Message]) -> Conversation:
    row = fields.row
    if not any(message.is_reply for message in messages):
        raise row.error("the chat has no reply from the assistant to learn from. Add one, or remove the row.")
    if fields.peek("system") and messages[0].role != "system":
        messages.insert(0, said("system", fields.text("system")))
    elif fields.peek("system") == messages[0].content:
        fields.take("system")

    variables = decoded(fields.take("chat_template_kwargs") or {})
    if not isinstance(variables, dict):
        raise row.error("'chat_template_kwargs' must be an object.")
    lists = {"tools": _tools(fields), "documents": fields.items("documents", "documents")}
    return Conversation(messages, variables | {name: items for name, items in lists.items() if items})


def _tools(fields: Fields) -> list[dict[str, Any]]:
    name = "tools" if fields.peek("tools") else "functions"
    as_templates_take_them = name == "tools" and isinstance(fields.peek(name), list)
    tools = [decoded(tool) for tool in fields.items(name, "JSON schemas")]
    if not all(isinstance(tool, dict) for tool in tools):
        raise fields.row.error(f"'{name}' must be a list of JSON schemas.")
    return [
        tool if as_templates_take_them or "function" in tool else {"type": "function", "function": tool}
        for tool in tools
    ]
