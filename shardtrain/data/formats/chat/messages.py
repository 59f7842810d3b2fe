"""The ways that datasets write one message, read as chat templates take it."""

import json
import re
from typing import Any, NamedTuple

from shardtrain.data.formats.fields import decoded
from shardtrain.data.preparing.row import Row

Span = tuple[int, int]

IMAGE = "\ufdd1"  # stands for one in a message's content. Unicode sets it aside for a program's own use
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function": "tool",
    "ipython": "tool",
}
_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "base64")
_LOSS_SWITCHES = ("weight", "train", "training")


class Message(NamedTuple):
    fields: dict[str, Any]
    """What the template gets."""
    trained: bool
    parts: list[Span] | None = None
    """The characters of the content that get a loss, if not all do."""
    images: tuple[Any, ...] | None = None
    """If the content came in parts: for each `IMAGE` in it, what its part holds, or None."""

    def is_like(self, other: "Message") -> bool:
        """Whether or not its content came in parts."""
        return self._replace(images=self.images or None) == other._replace(images=other.images or None)

    def without_loss(self) -> "Message":
        return self._replace(trained=False, parts=None)

    @property
    def role(self) -> str:
        return self.fields["role"]

    @property
    def content(self) -> str:
        return self.fields["content"]

    @property
    def is_reply(self) -> bool:
        return self.role == "assistant"

    @property
    def is_empty_reply(self) -> bool:
        says_more = any(self.fields.get(name) for name in ("tool_calls", *REASONING_FIELDS))
        return self.is_reply and self.trained and not self.content.strip() and not says_more


def read_message(row: Row, name: str, turn: Any) -> Message:
    turn = decoded(turn)
    if not isinstance(turn, dict):
        raise row.error(f"'{name}' must be an object with 'role' and 'content', or 'from' and 'value'.")
    fields = {key: value for key, value in turn.items() if value not in (None, [])}
    role_key = "from" if "from" in fields else "role"
    content_key = "value" if "value" in fields and "content" not in fields else "content"
    written_role = row.string(f"{name}.{role_key}", fields.pop(role_key, None)).strip().lower()
    if written_role not in _ROLES:
        raise row.error(f"'{name}' has the role {written_role!r}. Use one of: {', '.join(_ROLES)}.")
    role = _ROLES[written_role]

    content = fields.pop(content_key, None)
    if not content and "refusal" in fields:
        content = fields.pop("refusal")
    if "function_call" in fields and "tool_calls" not in fields:
        fields["tool_calls"] = [{"function": fields.pop("function_call")}]
    if written_role == "function_call":
        content, fields["tool_calls"] = _calls_in(row.string(f"{name}.{content_key}", content))
    if calls := decoded(fields.pop("tool_calls", None)):
        fields["tool_calls"] = [_call(row, name, call) for call in _as_list(calls)]
        content = content or ""

    images = None
    if isinstance(content, list) and all(
        isinstance(part, dict) and ({"type", "text"} & set(part) or (role == "user" and _is_image(part)))
        for part in content
    ):
        images = tuple(_held_by(part) for part in content if _is_image(part))
        content = _joined(row, f"{name}.{content_key}", content, fields)
    elif role == "tool" and not isinstance(content, str | None):
        content = json.dumps(content, ensure_ascii=False)
    fields |= {"role": role, "content": row.string(f"{name}.{content_key}", content)}
    for key in fields.keys() & REASONING_FIELDS:
        fields[key] = row.string(f"{name}.{key}", fields[key])

    parts = _trained_parts(row, name, fields)
    trained = _is_trained(row, name, fields, default=role == "assistant" or bool(parts))
    return Message(fields, trained, parts, images)


def _calls_in(text: str) -> tuple[str, list[dict[str, Any]]]:
    """LLaMA-Factory's `function_call` turn: what the assistant says first, and its calls."""
    said, tag, calls = text.partition("<tool_call>")
    if tag and calls.rstrip().endswith("</tool_call>"):
        calls = calls.rstrip().removesuffix("</tool_call>")
    else:
        thought = re.match(r"\s*<think>.*</think>\s*", text, re.DOTALL)
        said = thought[0] if thought else ""
        calls = text.removeprefix(said)
    return said, [{"function": call} for call in _as_list(decoded(calls))]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _call(row: Row, name: str, call: Any) -> dict[str, Any]:
    call = decoded(call)
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise row.error(f"a tool call of '{name}' must be an object with a 'name' and 'arguments'.")
    arguments = decoded(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, dict):
        raise row.error(
            f"the 'arguments' of a tool call of '{name}' must be a JSON object, not {arguments!r:.60}."
        )
    function = function | {"arguments": arguments}
    if "function" not in call:
        return function
    return ({} if "type" in call else {"type": "function"}) | call | {"function": function}


def _joined(row: Row, name: str, parts: list[dict[str, Any]], fields: dict[str, Any]) -> str:
    """The text of a content in parts. Reasoning among them moves to `fields`."""
    texts = []
    for part in parts:
        kind = part.get("type")
        if _is_image(part):
            texts.append(IMAGE)
        elif kind in ("thinking", "reasoning"):
            reasoning = row.string(name, part.get(kind, part.get("text")))
            fields["reasoning_content"] = fields.get("reasoning_content", "") + reasoning
        elif kind == "refusal" or "text" in part:
            texts.append(row.string(name, part.get("text", part.get("refusal"))))
        else:
            raise row.error(f"'{name}' has a part of type {kind!r}, and `chat` reads text and images only.")
    return "".join(texts)


def _is_image(part: dict[str, Any]) -> bool:
    return part["type"] in _IMAGE_TYPES if "type" in part else bool(part.get("image"))


def _held_by(part: dict[str, Any]) -> Any:
    key = next(filter(part.get, _IMAGE_KEYS), None)
    is_bare_base64 = key == "base64" and not str(part[key]).startswith("data:")
    return f"data:;base64,{part['base64']}" if is_bare_base64 else part.get(key or "")


def _is_trained(row: Row, name: str, fields: dict[str, Any], default: bool) -> bool:
    switches = {key: fields.pop(key) for key in _LOSS_SWITCHES if key in fields}
    for key, value in switches.items():
        if value not in (0, 1):
            raise row.error(f"'{name}.{key}' must be 0, 1, true or false, not {value!r:.60}.")
    return all(switches.values()) if switches else default


def _trained_parts(row: Row, name: str, fields: dict[str, Any]) -> list[Span] | None:
    """axolotl's `train_detail`, whose ends are inclusive."""
    if "train_detail" not in fields:
        return None
    try:
        details, length = fields.pop("train_detail"), len(fields["content"])
        return [
            (max(0, int(detail["begin_offset"])), min(int(detail["end_offset"]) + 1, length))
            for detail in details
            if detail["train"]
        ]
    except (KeyError, TypeError, ValueError):
        raise row.error(
            f"'{name}.train_detail' must be a list of objects with 'begin_offset', 'end_offset' and 'train'."
        ) from None
