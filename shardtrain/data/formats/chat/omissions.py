"""What a template leaves out of a chat."""

import re
from typing import Any, NamedTuple

from shardtrain.data.formats.chat.messages import REASONING_FIELDS
from shardtrain.data.formats.chat.template import MARK, Template, Turn, changed_call, function_of

CONTENT, CALLS, REASONING = "content", "tool calls", "reasoning"

_KNOWN_FIELDS = {"role", "content", "tool_calls", "tool_call_id", "id", "name", *REASONING_FIELDS}
_NUMBERED_MARK = re.compile(rf"{MARK}(\d{{6}})")


class Omission(NamedTuple):
    turn: int
    what: str


def omissions(template: Template, turns: list[Turn], variables: dict[str, Any], text: str) -> set[Omission]:
    """Put a numbered mark into everything that carries content, and see which do not come out."""
    if all(len(turn) == 2 and turn["content"].strip() in text for turn in turns):
        return set()
    carriers: list[Omission] = []

    def mark(index: int, what: str) -> str:
        carriers.append(Omission(index, what))
        return f"{MARK}{len(carriers) - 1:06}"

    probe = []
    for index, turn in enumerate(turns):
        changes: Turn = {name: mark(index, REASONING) for name in REASONING_FIELDS if turn.get(name)}
        if content := turn["content"].strip():
            # Templates cut a <think> block from a reply, and know a tool's result by the tags around it.
            opening = re.match(rf"(?:{template.tag.pattern})?\s*", content)
            start = opening.end() if opening else 0
            head, rest = content[:start], content[start:]
            if turn["role"] != "assistant":
                changes["content"] = head + mark(index, CONTENT) + rest
            else:
                has_block = template.tag.search(rest) and not template.tag.match(rest)
                changes["content"] = (
                    head + (mark(index, REASONING) if has_block else "") + rest + mark(index, CONTENT)
                )
        if "tool_calls" in turn:
            changes["tool_calls"] = [
                changed_call(
                    call,
                    name=function_of(call)["name"] + mark(index, CALLS),
                    arguments={"key": mark(index, CALLS)},
                )
                for call in turn["tool_calls"]
            ]
        probe.append(turn | changes)

    shown, answered = set(), set()
    for number in map(int, _NUMBERED_MARK.findall(template.render(probe, variables))):
        index = carriers[number].turn
        if turns[index]["role"] == "tool":
            answered.add(index - 1)
        # What is put after the result of the turn's own call is no longer part of that reply.
        if index not in answered or turns[index]["role"] != "assistant":
            shown.add(number)
    return {carrier for number, carrier in enumerate(carriers) if number not in shown}


def unknown_names(template: Template, turns: list[Turn], variables: dict[str, Any]) -> set[str]:
    """The variables and the messages' other fields that the template does not read."""
    fields = {name for turn in turns for name in turn.keys() - _KNOWN_FIELDS}
    unknown = {name for name in fields | variables.keys() if not template.mentions(name)}
    # Any template that knows tools mentions `name`, so a speaker's is looked for. A tool's repeats its call.
    if any("name" in turn and turn["role"] != "tool" for turn in turns):
        probe = [
            turn | {"name": MARK} if "name" in turn and turn["role"] != "tool" else turn for turn in turns
        ]
        if MARK not in template.attempt(probe, variables):
            unknown.add("name")
    return unknown
