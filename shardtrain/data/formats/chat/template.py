"""A chat template, and its habits: found by rendering small chats, not from a list of models."""

import json
import re
from datetime import datetime
from functools import cached_property
from itertools import product, starmap
from os.path import commonprefix
from typing import Any, NamedTuple

from shardtrain.data.formats.chat.messages import IMAGE, REASONING_FIELDS, Span
from shardtrain.data.preparing.tokenizer import GENERATION_TAG, Tokenizer
from shardtrain.errors import ShardtrainError

Turn = dict[str, Any]

# Stands in for a text, to see where the template puts it. No filter changes digits, `tojson` included.
MARK = "739104658273"

# A template that prints the date would otherwise give other samples on each day.
_TODAY = {"strftime_now": datetime(2026, 1, 1).strftime}
_EDGE = "\ufdd0"  # Unicode sets it aside for a program's own use
_BRACKETED = r"<[^<>\s]+>|\[[^\[\]\s]+\]"

_QUESTION = {"role": "user", "content": "question"}
_MARKED_QUESTION = {"role": "user", "content": MARK}
_ANSWER = {"role": "assistant", "content": "answer"}
_MARKED_ANSWER = {"role": "assistant", "content": MARK}
_CALL_ID = "a1b2c3d4e"
_FUNCTION = {"name": "look_up", "arguments": {"key": MARK}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _CALL_ID, "type": "function", "function": _FUNCTION}],
}
_MARKED_RESULT = {"role": "tool", "name": "look_up", "tool_call_id": _CALL_ID, "content": MARK}


class _Dialect(NamedTuple):
    """How a template takes a tool call."""

    nested: bool
    """Whether the name and arguments are under `function`."""
    no_content: str | None
    arguments_as_text: bool

    def turn(self, turn: Turn) -> Turn:
        return turn | {
            "content": turn["content"] or self.no_content,
            "tool_calls": list(map(self._call, turn["tool_calls"])),
        }

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        if self.arguments_as_text:
            call = changed_call(
                call, arguments=json.dumps(function_of(call)["arguments"], ensure_ascii=False)
            )
        if self.nested == ("function" in call):
            return call
        return call | ({"type": "function", "function": call} if self.nested else call["function"])


class Template:
    def __init__(self, tokenizer: Tokenizer, source: str, with_images: bool = False) -> None:
        self._tokenizer, self._source, self._with_images = tokenizer, source, with_images
        self._with_edges, tags = GENERATION_TAG.subn(rf"{{%\1 if true %}}{_EDGE}{{% endif \2%}}", source)
        self.marks_replies = tags > 0
        """Whether it has `{% generation %}` tags."""
        self._words = set(re.findall(r"\w+", source))
        unusual = [
            token for token in tokenizer.added_tokens if token.strip() and not re.fullmatch(_BRACKETED, token)
        ]
        self.tag = re.compile("|".join([_BRACKETED, *map(re.escape, sorted(unusual, key=len, reverse=True))]))
        """Matches a piece of markup, such as `<|end|>` or `[INST]`."""

    def render(self, turns: list[Turn], variables: dict[str, Any], prompt: bool = False) -> str:
        return self._tokenizer.render(self._source, self._in_dialect(turns), prompt, **_TODAY | variables)

    def attempt(self, turns: list[Turn], variables: dict[str, Any], prompt: bool = False) -> str:
        """For a chat of our own making, which the template is free to refuse: then, nothing."""
        try:
            return self.render(turns, variables, prompt)
        except ShardtrainError:
            raise
        except Exception:  # a template is a program, and can raise anything
            return ""

    def render_with_spans(self, turns: list[Turn], variables: dict[str, Any]) -> tuple[str, list[Span]]:
        """The text, and what the `{% generation %}` tags enclose of it."""
        marked = self._tokenizer.render(
            self._with_edges, self._in_dialect(turns), False, **_TODAY | variables
        )
        edges = [edge.start() - earlier for earlier, edge in enumerate(re.finditer(_EDGE, marked))]
        return marked.replace(_EDGE, ""), list(zip(edges[::2], edges[1::2], strict=True))

    def mentions(self, name: str) -> bool:
        return name in self._words

    def adapted(self, turn: Turn) -> Turn:
        """`turn` under the names that this template knows."""
        if turn["role"] == "developer" and not self._knows_developer:
            return turn | {"role": "system"}
        if reasoning := next((turn[name] for name in REASONING_FIELDS if turn.get(name)), None):
            others = {name: value for name, value in turn.items() if name not in REASONING_FIELDS}
            return others | {self._reasoning_field: reasoning}
        return turn

    def shared_length(self, text: str, markup: str) -> int:
        """How far `text` starts like `markup`, short of a tag that they only begin alike."""
        if text.startswith(markup):
            return len(markup)
        length = len(commonprefix([text[: len(markup)], markup]))  # noqa: RUF071 (not paths)
        return next(
            (tag.start() for tag in self.tag.finditer(markup) if tag.start() < length < tag.end()), length
        )

    @cached_property
    def has_prompt(self) -> bool:
        """Whether `add_generation_prompt` opens a reply."""
        return self.attempt([_QUESTION], {}, prompt=True) not in ("", self.attempt([_QUESTION], {}))

    @cached_property
    def ending(self) -> str:
        """What follows the content of a chat's last reply."""
        return after_mark(self.attempt([_QUESTION, _MARKED_ANSWER], {})) or ""

    @cached_property
    def stop_tag(self) -> str:
        """The first tag of that ending, if it has one."""
        return next(iter(self.tag.findall(self.ending)), "")

    def closing_tag(self, after_calls: bool) -> str:
        """Where a reply has no ending of its own, the tag of the next turn: the model stops by writing it."""
        return self._closing_tags[after_calls]

    def stop_tokens(self, with_calls: bool) -> list[int]:
        tags = self.tag.findall(self.ending + self.closing_tag(False))
        tags = tags[:1] + [tag for tag in tags if tag == self._tokenizer.eos_token]
        if with_calls:  # tags close the call itself too, and another may follow it
            ending = after_mark(self.attempt([_QUESTION, _CALL], {})) or ""
            tags += self.tag.findall(ending + self.closing_tag(True))[-1:]
        return [token for tag in tags if (token := self._tokenizer.token_id(tag)) is not None]

    @cached_property
    def _closing_tags(self) -> tuple[str, str]:
        if self.ending.strip() or self.marks_replies:
            return "", ""
        question = self._opening([_QUESTION, _ANSWER], _MARKED_QUESTION)
        return question, self._opening([_QUESTION, _CALL], _MARKED_RESULT) or question

    def _opening(self, earlier: list[Turn], marked: Turn) -> str:
        """The first tag, or else line, of what opens `marked`."""
        before = self.attempt([*earlier, marked], {}).rpartition(MARK)[0]
        # From the last reply on, since what precedes it may be rendered differently now.
        anchor = MARK if "tool_calls" in earlier[-1] else earlier[-1]["content"]
        if anchor not in before:
            return ""
        gap, own = before.rpartition(anchor)[2], self.attempt(earlier, {}).rpartition(anchor)[2]
        opening = re.match(rf"\s*(?:{self.tag.pattern}|[^\n]*\S)", gap[self.shared_length(gap, own) :])
        return opening[0] if opening else ""

    @cached_property
    def _knows_developer(self) -> bool:
        return MARK in self.attempt([{"role": "developer", "content": MARK}, _QUESTION, _ANSWER], {})

    @cached_property
    def _reasoning_field(self) -> str:
        chats = {name: [_QUESTION, _ANSWER | {name: MARK}] for name in REASONING_FIELDS}
        shown = [name for name, chat in chats.items() if MARK in self.attempt(chat, {})]
        return next(iter(shown or filter(self.mentions, REASONING_FIELDS)), REASONING_FIELDS[0])

    def _in_dialect(self, turns: list[Turn]) -> list[Turn]:
        turns = [
            self._dialects["function" in turn["tool_calls"][0]].turn(turn) if "tool_calls" in turn else turn
            for turn in turns
        ]
        return [in_parts(turn) if self._takes_in_parts(turn["content"]) else turn for turn in turns]

    def _takes_in_parts(self, content: str | None) -> bool:
        return content is not None and (self._needs_parts or (self._with_images and IMAGE in content))

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether it renders a content only as a list of parts, as LLaVA's does."""

        def marks(turns: list[Turn]) -> int:
            try:
                return self._tokenizer.render(self._source, turns, False).count(MARK)
            except Exception:  # as in `attempt`
                return 0

        chat = [_MARKED_QUESTION, _MARKED_ANSWER]
        return marks(chat) < len(chat) == marks(list(map(in_parts, chat))) and self.mentions("text")

    @cached_property
    def _dialects(self) -> dict[bool, _Dialect]:
        """For calls that are written nested, and that are not: the nearest form that comes out right."""
        known = list(
            filter(self._takes, starmap(_Dialect, product((True, False), ("", None), (False, True))))
        )
        return {
            nested: min(known, key=lambda form: form.nested != nested, default=_Dialect(nested, "", False))
            for nested in (True, False)
        }

    def _takes(self, dialect: _Dialect) -> bool:
        call = _CALL if dialect.nested else _CALL | {"tool_calls": [{"id": _CALL_ID, **_FUNCTION}]}
        try:
            text = self._tokenizer.render(self._source, [_QUESTION, dialect.turn(call)], False)
        except Exception:  # as in `attempt`
            return False
        garbled = "{'key'" in text or '\\"key' in text  # as Python prints it, or quoted twice
        return "look_up" in text and MARK in text and not garbled


def in_parts(turn: Turn) -> Turn:
    pieces = list(filter(None, re.split(f"({IMAGE})", turn["content"]))) or [""]
    parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
    return turn | {"content": parts}


def marked(turn: Turn) -> Turn:
    """`turn` with the mark in place of its content, or of its last call's arguments."""
    if "tool_calls" not in turn:
        return turn | {"content": MARK}
    *others, last = turn["tool_calls"]
    return turn | {"tool_calls": [*others, changed_call(last, arguments={"key": MARK})]}


def after_mark(text: str) -> str | None:
    _, found, after = text.rpartition(MARK)
    return after if found else None


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    return call.get("function", call)


def changed_call(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return call | ({"function": call["function"] | changes} if "function" in call else changes)
