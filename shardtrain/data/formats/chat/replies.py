"""Where each reply lies in a rendered chat.

A reply runs from the end of the generation prompt through what ends its turn. Many templates render a turn
differently once another follows it, so a shorter chat's length says little. Instead, a message is swapped for
a mark: what follows the mark also follows the message, and gives its place from the end of the text.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from shardtrain.data.formats.chat.messages import Span
from shardtrain.data.formats.chat.template import MARK, Template, Turn, after_mark, marked


class UnfitTemplate(Exception):
    """The template cannot render this chat so that it can be learnt."""


@dataclass(frozen=True)
class RenderedChat:
    template: Template
    turns: list[Turn]
    variables: dict[str, Any]
    text: str
    _probes: dict[int, str] = field(default_factory=dict)

    def reply(self, index: int) -> Span:
        return self._start(index), self._stop(index)

    def content(self, index: int) -> Span:
        """Where the content of any message lies, to the character."""
        content = self.turns[index]["content"]
        stop = self._position(after_mark(self._with(index, self.turns[index] | {"content": MARK})), index)
        if self.text.endswith(content, 0, stop):
            return stop - len(content), stop
        if self.text.endswith(content.strip(), 0, stop):  # as if the template had not trimmed it
            return stop - len(content.rstrip()), stop
        raise UnfitTemplate(f"it rewrites message {index + 1}, so the parts to learn cannot be found in it")

    def _start(self, index: int) -> int:
        template, earlier = self.template, self.turns[:index]
        if template.has_prompt and earlier:
            prompt = template.attempt(earlier, self.variables, prompt=True)
            if prompt and self.text.startswith(prompt):
                return len(prompt)
        elif len(self.turns[index]) == 2 and MARK in self._probe(index):  # a role and a content only
            return template.shared_length(self.text, self._probe(index).rpartition(MARK)[0])

        # Otherwise it starts where the text parts from the markup that leads up to any reply.
        rest = after_mark(self._probe(index - 1)) if earlier else None
        lead = None
        if rest is None:
            rest = self.text
        else:
            earlier = [*earlier[:-1], marked(earlier[-1])]
            if template.has_prompt:
                lead = after_mark(template.attempt(earlier, self.variables, prompt=True))
        if lead is None:
            up_to_reply = [*earlier, {"role": "assistant", "content": MARK}]
            text = template.attempt(up_to_reply + self.turns[index + 1 :], self.variables)
            before_reply = (text or template.render(up_to_reply, self.variables)).rpartition(MARK)[0]
            lead = before_reply.rpartition(MARK)[2]
        return self._position(rest[template.shared_length(rest, lead) :], index)

    def _stop(self, index: int) -> int:
        if index == len(self.turns) - 1:
            return len(self.text)
        rest = after_mark(self._probe(index))
        return self._position(rest and rest[self._length_of_ending(index, rest) :], index)

    def _length_of_ending(self, index: int, rest: str) -> int:
        """How much of `rest`, which follows the reply's mark, is still the reply."""
        template, turn = self.template, self.turns[index]
        ending = None
        if len(turn) > 2 or self.variables:  # more than a role and a content can change what follows
            ending = after_mark(template.attempt([*self.turns[:index], marked(turn)], self.variables))
        ending = template.ending if ending is None else ending
        length = template.shared_length(rest, ending)

        closing = template.closing_tag("tool_calls" in turn)
        if closing and rest.startswith(closing, length):
            return length + len(closing)
        # Once a turn follows, another tag may take the place of the one that ends a chat.
        replaced = template.stop_tag in ending and template.stop_tag not in rest[:length]
        if (closing or replaced) and (tag := re.match(rf"\s*(?:{template.tag.pattern})", rest[length:])):
            return length + tag.end()
        return length

    def _probe(self, index: int) -> str:
        if index not in self._probes:
            self._probes[index] = self._with(index, marked(self.turns[index]))
        return self._probes[index]

    def _with(self, index: int, stand_in: Turn) -> str:
        return self.template.attempt(
            [*self.turns[:index], stand_in, *self.turns[index + 1 :]], self.variables
        )

    def _position(self, rest: str | None, index: int) -> int:
        if rest is None or not self.text.endswith(rest):
            raise UnfitTemplate(
                f"message {index + 1} cannot be found in it. Mark replies with {{% generation %}}"
            )
        return len(self.text) - len(rest)
