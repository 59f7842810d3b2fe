"""From a conversation to the texts to train on, each with the spans that get a loss."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from shardtrain.data.formats.chat.conversations import Conversation
from shardtrain.data.formats.chat.messages import IMAGE, Message, Span
from shardtrain.data.formats.chat.omissions import (
    CALLS,
    REASONING,
    Omission,
    omissions,
    unknown_names,
)
from shardtrain.data.formats.chat.replies import RenderedChat, UnfitTemplate
from shardtrain.data.formats.chat.template import Template
from shardtrain.data.preparing.tokenizer import Tokenizer


class Text(NamedTuple):
    text: str
    trained: list[Span]
    images: tuple[Any, ...] = ()


class Renderer:
    def __init__(self, tokenizer: Tokenizer, split_chats: bool, image_template: str | None = None) -> None:
        """`image_template` takes the place of the tokenizer's, and is given images."""
        self._tokenizer, self._split_chats, self._image_template = tokenizer, split_chats, image_template
        self._templates: dict[bool, Template] = {}
        self._with_calls: set[Template] = set()
        self._ends_with_eos = False

    def render(self, conversation: Conversation) -> tuple[list[Text], set[str]]:
        """The conversation's samples, and in words what the template leaves out of them."""
        if conversation.segments:
            return [self._joined(conversation)], set()
        messages, variables = conversation.messages, conversation.variables
        if not messages:
            return [], set()
        template = self._template(with_tools="tools" in variables)
        turns = [template.adapted(message.fields) for message in messages]
        if any("tool_calls" in turn for turn in turns):
            self._with_calls.add(template)

        texts, left_out = [], {f"'{name}'" for name in unknown_names(template, turns, variables)}
        to_learn = [index for index, message in enumerate(messages) if message.trained]
        while to_learn:
            text, tagged = template.render_with_spans(turns, variables)
            chat = RenderedChat(template, turns, variables, text)
            omitted = omissions(template, turns, variables, text)
            # A reply that is whole only while it is the last is learnt in a chat that ends with it.
            shortened = {omission for omission in omitted if self._is_shown_when_last(chat, omission)}
            later = {index for index, _ in shortened if index in to_learn and self._split_chats}
            for index, what in sorted(omitted):
                if (index, what) not in shortened:
                    left_out.add(_describe(chat, index, what))
                elif index in to_learn and index not in later:
                    left_out.add(f"earlier replies' {what} (see data.split_chats)")
            if now := [index for index in to_learn if index not in later]:
                ended = self._ended(_with_spans(chat, messages, now, tagged), template)
                images = sum(turn["content"].count(IMAGE) for turn in turns)
                texts.append(ended._replace(images=tuple(conversation.images[:images])))
            to_learn = sorted(later)
            turns = turns[: max(later, default=0) + 1]
        return texts[::-1], left_out

    def stop_tokens(self) -> list[int]:
        """Of the replies that were rendered so far."""
        tokens = [
            token
            for template in self._templates.values()
            for token in template.stop_tokens(template in self._with_calls)
        ]
        if self._ends_with_eos and (eos := self._tokenizer.token_id(self._tokenizer.eos_token)) is not None:
            tokens.append(eos)
        return list(dict.fromkeys(tokens))

    def replies_end(self) -> bool:
        return not self._tokenizer.recipe_template or all(map(_ends_replies, self._templates.values()))

    def _ended(self, text: Text, template: Template) -> Text:
        """Where nothing in a model's template ends a reply, an EOS does. The recipe's is taken as it is."""
        if _ends_replies(template) or self._tokenizer.recipe_template:
            return text
        if not text.trained or text.trained[-1][1] < len(text.text):
            return text
        self._ends_with_eos, ended = True, text.text + self._tokenizer.eos_token
        return Text(ended, [*text.trained, (len(text.text), len(ended))])

    def _template(self, with_tools: bool) -> Template:
        if with_tools not in self._templates:
            tokenizer, own = self._tokenizer, self._image_template
            source = own or (tokenizer.tool_template if with_tools else tokenizer.chat_template)
            self._templates[with_tools] = Template(tokenizer, source, with_images=bool(own))
        return self._templates[with_tools]

    def _is_shown_when_last(self, chat: RenderedChat, omission: Omission) -> bool:
        turns = chat.turns[: omission.turn + 1]
        if turns[-1]["role"] != "assistant" or len(turns) == len(chat.turns):
            return False
        text = chat.template.attempt(turns, chat.variables)
        return bool(text) and omission not in omissions(chat.template, turns, chat.variables, text)

    def _joined(self, conversation: Conversation) -> Text:
        segments, tokenizer = conversation.segments, self._tokenizer
        if conversation.is_completion:
            self._ends_with_eos = True
            (prompt, _), (completion, _) = segments
            bos = tokenizer.bos_token if tokenizer.adds_bos else ""
            segments = [
                (bos + prompt.removeprefix(bos), False),
                (completion.removesuffix(tokenizer.eos_token) + tokenizer.eos_token, True),
            ]
        text, spans = "", []
        for segment, trained in segments:
            if trained:
                spans.append((len(text), len(text) + len(segment)))
            text += segment
        return Text(text, spans)


def _ends_replies(template: Template) -> bool:
    return bool(template.ending.strip() or template.closing_tag(False) or template.marks_replies)


def _describe(chat: RenderedChat, index: int, what: str) -> str:
    """Refuses an omission that would leave a wrong reply to learn."""
    turn = chat.turns[index]
    if what == CALLS:
        raise UnfitTemplate(
            f"it leaves out a tool call of message {index + 1}. Use a data.chat_template that renders it"
        )
    if what == REASONING:
        return "the replies' reasoning"
    if turn["role"] in ("user", "tool"):
        raise UnfitTemplate(
            f"it leaves out message {index + 1}, which the reply answers. Use a data.chat_template that "
            f"renders the role {turn['role']}"
        )
    if turn["role"] != "assistant":
        return f"{turn['role']} messages"
    if "tool_calls" not in turn:
        raise UnfitTemplate("it leaves a reply's content out")
    return "the content beside tool calls"


def _with_spans(chat: RenderedChat, messages: list[Message], learnt: list[int], tagged: list[Span]) -> Text:
    template, text = chat.template, chat.text
    replies = [index for index, turn in enumerate(chat.turns) if turn["role"] == "assistant"]
    if (
        template.marks_replies
        and learnt == replies
        and all(messages[index].parts is None for index in learnt)
    ):
        return Text(text, tagged)

    spans: list[Span] = []
    for index in learnt:
        spans += _spans_of(chat, index, messages[index], tagged)
    ends_with_reply = learnt[-1] == len(chat.turns) - 1 and learnt[-1] in replies
    if ends_with_reply and (closing := template.closing_tag("tool_calls" in chat.turns[-1])):
        spans.append((len(text), len(text) + len(closing)))
        text += closing
    return Text(text, spans)


def _spans_of(chat: RenderedChat, index: int, message: Message, tagged: list[Span]) -> Iterator[Span]:
    whole = [chat.reply(index) if message.is_reply else chat.content(index)]
    if message.is_reply and chat.template.marks_replies:
        whole = [(start, stop) for start, stop in tagged if start < whole[0][1] and whole[0][0] < stop]
    if message.parts is None:
        yield from whole
        return
    first, last = chat.content(index)
    for start, stop in whole:
        yield from ((start, min(stop, first)), (max(start, last), stop))
    yield from ((first + start, min(first + stop, last)) for start, stop in message.parts)
