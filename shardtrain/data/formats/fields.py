"""Reading a row's fields, by the rules that chats, preferences, pairs and labelled texts share."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from shardtrain.data.preparing.files import Source
from shardtrain.data.preparing.row import Row, some_fields

# A blank line joins those that a row has into its prompt.
QUESTIONS = ("question", "instruction", "query")
PROMPT_PARTS = (*QUESTIONS, "input", "context")
ANSWERS = ("output", "response", "answer")

_ROW_ID = re.compile(r"(.*_)?(id|idx|uuid|index)|", re.IGNORECASE)
_ITEM = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|-?\d{1,18}+(?:\.\d*+)?|True|False""")
_PRINTED_ITEMS = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})(?:\s*+,\s*+|\s++|(?=\])))*+\]")


class Fields:
    """A row's fields, with a record of those that were read."""

    def __init__(self, row: Row, source: Source | None = None) -> None:
        self.row, self.source = row, source
        # A table gives every row every column, null where the row had none.
        self._given = {name: value for name, value in row.fields.items() if value is not None}
        self._left = dict(self._given)

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def first_of(self, *names: str) -> str | None:
        return next(filter(self.__contains__, names), None)

    def open_up(self, name: str) -> None:
        """Makes each key of the object `name` a field, as in `translation.en`."""
        if isinstance(self.peek(name), dict):
            inner = {f"{name}.{key}": value for key, value in self.take(name).items()}
            self.row.fields.update(inner)
            for fields in (self._given, self._left):
                fields.update({key: value for key, value in inner.items() if value is not None})

    def peek(self, name: str) -> Any:
        return self._given.get(name)

    def take(self, name: str, default: Any = None) -> Any:
        self._left.pop(name, None)
        return self._given.get(name, default)

    def text(self, name: str, default: str | None = None) -> str:
        return self.row.string(name, self.take(name, default))

    def filled(self, name: str, key: str) -> str:
        """A text that the row must have. `key` is the recipe's key that names the field."""
        self.require(name, key)
        if not (text := self.text(name)).strip():
            raise self.empty(name)
        return text

    def require(self, name: str, key: str) -> None:
        if name not in self.row.fields:
            raise self.row.error(
                f"the row has no '{name}', only: {self.names()}. {key} names the field to read."
            )
        if name not in self:
            raise self.empty(name)

    def prompt(self, names: tuple[str, ...] = PROMPT_PARTS) -> str:
        """Its instruction or question, with any input and context. Empty if it has none of those fields."""
        parts = {name: self.text(name) for name in names if name in self}
        if parts and not any(map(str.strip, parts.values())):
            raise self.empty(next(iter(parts)))
        return "\n\n".join(filter(None, parts.values()))

    def items(self, name: str, of: str) -> list[Any]:
        value = decoded(self.take(name) or [])
        if not isinstance(value, list):
            raise self.row.error(
                f"'{name}' must be a list of {of}, not {json.dumps(value, default=str):.60}."
            )
        return value

    def empty(self, name: str) -> Exception:
        return self.row.error(f"'{name}' is empty. Fill it in, or remove the row.")

    def names(self) -> str:
        """For a message."""
        return some_fields([*self._given, *self.row.unread])

    def unread(self) -> list[str]:
        """Those that hold something and were not taken, apart from ids."""
        left = [name for name, value in self._left.items() if value not in ("", [], {})]
        return [name for name in (*left, *self.row.unread) if not _ROW_ID.fullmatch(name)]


def as_list(value: Any) -> list[Any] | None:
    """A list, or one in a table's cell as JSON, Python or NumPy prints it. None for anything else."""
    if isinstance(items := decoded(value), list):
        return items
    if isinstance(value, str) and _PRINTED_ITEMS.fullmatch(value.strip()):
        with suppress(SyntaxError, ValueError):  # one by one, since NumPy puts no commas between them
            return [ast.literal_eval(item) for item in _ITEM.findall(value)]
    return None


def decoded(value: Any) -> Any:
    """Tables, and OpenAI's tool calls, hold nested values as JSON text. Other text stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value
