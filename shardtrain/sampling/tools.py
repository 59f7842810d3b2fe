"""Tool calls: reading them in a reply, making them, and writing their results as the chat template would."""

import asyncio
import inspect
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, reduce
from os.path import commonprefix
from typing import Any, NamedTuple

from shardtrain.data.formats.chat.template import MARK, Turn, after_mark
from shardtrain.data.formats.prompts import PromptFormat
from shardtrain.errors import UserError
from shardtrain.sampling.peers import Peers
from shardtrain.seeds import seed_host

_QUESTION = {"role": "user", "content": "question"}
_NAME, _ARGUMENTS = "name_of_a_tool", {"first_key": "first value", "second_key": "second value"}
_WORD = r"([\w.-]+)"


class Call(NamedTuple):
    name: str
    arguments: Any
    seed: int
    where: str  # the prompt's row


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, since a user's client may be bound to the first that it meets."""
    return asyncio.new_event_loop()


class Tools:
    def __init__(self, prompts: PromptFormat) -> None:
        self._tools, self._template, self._variables = prompts.tools, prompts.template, prompts.variables
        self._tokenizer, self._syntax = prompts.tokenizer, None
        asking = self._template.attempt([_QUESTION], self._variables, prompt=True)
        shown = self._rendered([_QUESTION, _calling([(_NAME, _ARGUMENTS)])])
        results = self.text_of_results([{"role": "tool", "name": _NAME, "content": "a result"}], "")
        if not (all(name in asking for name in self._tools) and _NAME in shown and "a result" in results):
            raise UserError(
                "task.tools: the chat template does not show tools, calls and their results. Use a model "
                "that was trained to call tools, or give such a template in data.chat_template."
            )
        if self._tokenizer.parse_reply([], [], []) is None:
            plain = self._rendered([_QUESTION, {"role": "assistant", "content": MARK}]).partition(MARK)[0]
            self._syntax = _Syntax.of(shown[self._template.shared_length(shown, plain) :])

    def read(self, ids: list[int]) -> Turn | None:
        """A reply without its last token, as a message with calls. None if it makes no well-formed call."""
        text = self._tokenizer.decode(ids)
        if self._syntax is None or (found := self._syntax.calls_in(text)) is None:
            return None
        before, calls = found
        content = self._tokenizer.decode(self._tokenizer.encode([before])[0].tolist(), skip_special=True)
        typed = [(name, self._typed(name, given) if self._syntax.pairs else given) for name, given in calls]
        functions = [{"type": "function", "function": {"name": n, "arguments": given}} for n, given in typed]
        return {"role": "assistant", "content": content.rstrip(), "tool_calls": functions}

    def run(self, calls: Sequence[Call], peers: Peers) -> list[tuple[str, bool]]:
        """Each call's result, and whether it failed. The model is told of an error, so that it can learn."""
        outcomes = [self._start(call, peers) for call in calls]
        loop = event_loop()
        waiting = {
            n: asyncio.ensure_future(o, loop=loop) for n, o in enumerate(outcomes) if inspect.isawaitable(o)
        }
        for index, future in waiting.items():
            with peers.busy_with(_activity(calls[index])):
                loop.run_until_complete(asyncio.wait([future]))
            outcomes[index] = future.exception() or future.result()
        failed = [isinstance(outcome, BaseException) for outcome in outcomes]
        texts = [
            str({"error": str(each)} if bad else each) for each, bad in zip(outcomes, failed, strict=True)
        ]
        return [
            (text.encode(errors="replace").decode(), bad) for text, bad in zip(texts, failed, strict=True)
        ]

    def text_of_results(self, results: list[Turn], written_end: str) -> str:
        """What follows a reply with calls, up to the next one. The model ended it with `written_end`."""
        names = [result["name"] for result in results]
        asked = [_QUESTION, _calling([*((name, {}) for name in names[:-1]), (names[-1], {"key": MARK})])]
        answers = [result | {"tool_call_id": _call_id(index)} for index, result in enumerate(results)]
        rest = self._template.attempt(asked + answers, self._variables, prompt=True).partition(MARK)[2]
        ending = (after_mark(self._rendered(asked)) or "").rstrip()
        return rest[self._template.shared_length(rest, ending) :].removeprefix(written_end)

    def _rendered(self, turns: list[Turn]) -> str:
        return self._template.attempt(turns, self._variables)

    def _start(self, call: Call, peers: Peers) -> Any:
        if call.name not in self._tools:
            return ValueError(f"Tool {call.name} not found.")
        seed_host(call.seed)
        with peers.busy_with(_activity(call)):
            try:
                return self._tools[call.name].function(**call.arguments)
            except (Exception, SystemExit) as error:
                return error

    def _typed(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Where a template writes each value bare, only the schema tells 7 from "7"."""
        known = (
            self._tools[name].schema["function"]["parameters"]["properties"] if name in self._tools else {}
        )
        for key, text in arguments.items():
            if known.get(key, {}).get("type", "string") != "string":
                with suppress(ValueError, RecursionError):
                    arguments[key] = json.loads(text.lower() if text in ("True", "False") else text)
        return arguments


class _Syntax(NamedTuple):
    """How a template writes a call: its name, and then its arguments as JSON, or else as `pairs` of tags."""

    first: re.Pattern[str]
    later: re.Pattern[str]  # in a list of calls, only the first has the list's opening
    pairs: re.Pattern[str] | None

    @classmethod
    def of(cls, shown: str) -> "_Syntax":
        opening, _, rest = shown.rpartition(_NAME)
        pairs, as_json = None, re.search(_loosely(json.dumps(_ARGUMENTS)), rest)
        if as_json:
            lead = rest[: as_json.start()]
        else:
            parts = re.split("|".join(word for pair in _ARGUMENTS.items() for word in pair), rest)
            lead, within, between = [*parts, "", ""][:3]
            before_key = commonprefix([lead[::-1], between[::-1]])[::-1]  # noqa: RUF071 (not paths)
            lead, end = lead.removesuffix(before_key), between.removesuffix(before_key)
            pattern = rf"{_loosely(before_key)}{_WORD}{_loosely(within)}(.*?){_loosely(end)}"
            pairs = re.compile(pattern, re.DOTALL)
        later = opening[max(0, opening.rfind("{")) :]
        first, following = (
            re.compile(_loosely(each.lstrip()) + _WORD + _loosely(lead)) for each in (opening, later)
        )
        syntax = cls(first, following, pairs)
        if not opening.strip() or syntax.calls_in(shown) != ("", [(_NAME, _ARGUMENTS)]):
            raise UserError(
                f"task.tools: cannot tell how to read a call such as {shown!r:.200}. Give the tokenizer a "
                "`response_template`, which transformers parses replies by."
            )
        return syntax

    def calls_in(self, text: str) -> tuple[str, list[tuple[str, Any]]] | None:
        """The text before them, and each call's name and arguments."""
        calls: list[tuple[str, Any]] = []
        found = first = self.first.search(text)
        while found:
            arguments, end = {}, found.end()
            while self.pairs and (pair := self.pairs.match(text, end)):
                arguments[pair[1]], end = pair[2], pair.end()
            if not self.pairs:
                try:
                    arguments, end = json.JSONDecoder().raw_decode(text, end)
                except (ValueError, RecursionError):
                    return None
            calls.append((found[1], arguments))
            found = self.later.search(text, end)
        return (text[: first.start()].strip(), calls) if first else None


def _loosely(markup: str) -> str:
    """A pattern for it with any white space between its words and signs."""
    return reduce(
        lambda so_far, part: rf"{so_far}{re.escape(part)}\s*", re.findall(r"\w+|\S", markup), r"\s*"
    )


def _calling(calls: list[tuple[str, dict[str, Any]]]) -> Turn:
    listed = [
        {"id": _call_id(index), "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def _call_id(index: int) -> str:
    return f"call{index:05}"  # Mistral's templates want nine letters or digits


def _activity(call: Call) -> str:
    return f"the tool {call.name}, called for {call.where}"
