"""The ways that datasets write a chat, read as one list of messages."""

from typing import Any

from shardtrain.data.preparing.rows import Row

Message = dict[str, Any]

COLUMNS = ("messages", "conversations", "instruction", "input", "output", "system", "tools")

_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "tool": "tool",
    "observation": "tool",
}


def messages_of(row: Row) -> list[Message]:
    """The chat in a `messages`, ShareGPT or Alpaca row."""
    fields = _present(row.fields)
    if turns := next((name for name in ("messages", "conversations") if name in fields), None):
        if not isinstance(fields[turns], list):
            raise row.error(f"'{turns}' must be a list of messages, not a {type(fields[turns]).__name__}.")
        messages = [_message(row, f"{turns}[{index}]", turn) for index, turn in enumerate(fields[turns])]
    elif "instruction" in fields:
        prompt = [row.string(name, fields.get(name, "")) for name in ("instruction", "input")]
        messages = [
            {"role": "user", "content": "\n\n".join(filter(None, prompt))},
            {"role": "assistant", "content": row.string("output", fields.get("output"))},
        ]
    else:
        raise row.error(
            "a chat needs 'messages', 'conversations', or 'instruction' and 'output'. "
            f"This row has: {', '.join(fields) or 'nothing'}."
        )
    if not any(message["role"] == "assistant" for message in messages):
        raise row.error("the chat has no reply from the assistant to learn from. Add one, or remove the row.")
    if fields.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": row.string("system", fields["system"])})
    return messages


def _message(row: Row, name: str, turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise row.error(f"'{name}' must be an object with 'role' and 'content', or 'from' and 'value'.")
    turn = _present(turn)
    role_key, content_key = ("from", "value") if "from" in turn else ("role", "content")
    role = row.string(f"{name}.{role_key}", turn.pop(role_key, None))
    if role.strip().lower() not in _ROLES:
        raise row.error(f"'{name}' has the role {role!r}. Use one of: {', '.join(_ROLES)}.")

    content = turn.pop(content_key, "" if "tool_calls" in turn else None)
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(row.string(f"{name}.{content_key}", part["text"]) for part in content)
    return turn | {
        "role": _ROLES[role.strip().lower()],
        "content": row.string(f"{name}.{content_key}", content),
    }


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    """Parquet gives every row every column, null where the row had none."""
    return {name: value for name, value in fields.items() if value is not None}
