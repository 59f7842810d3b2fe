"""Prompts for the model to complete, each with its row's other columns."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from shardtrain.config.problems import counted
from shardtrain.data.formats.chat.conversations import IMAGE_COLUMNS, Conversation, text_or_messages
from shardtrain.data.formats.chat.image_chats import ImageWriter, StoredImages
from shardtrain.data.formats.chat.image_format import ImageRowFormat
from shardtrain.data.formats.chat.rendering import Text
from shardtrain.data.formats.chat.samples import PlacedImage
from shardtrain.data.formats.chat.template import Template, in_parts
from shardtrain.data.formats.chat.vision import Vision, in_tokens
from shardtrain.data.formats.fields import Fields
from shardtrain.data.formats.findings import Findings, warn_of_findings
from shardtrain.data.formats.row_format import longest_span
from shardtrain.data.order.holdout import key_of
from shardtrain.data.preparing.cache import ABOUT, ArrayFile, Writer
from shardtrain.data.preparing.files import Selection, Source
from shardtrain.data.preparing.row import Row
from shardtrain.data.preparing.text_files import Reading
from shardtrain.data.preparing.tokenizer import Tokenizer, enough_of
from shardtrain.data.samples import NO_LOSS, Collate, Corpus, Longest
from shardtrain.errors import ShardtrainError, UserError
from shardtrain.hf.files import fetch
from shardtrain.hf.tool_schemas import Tool, load_tools
from shardtrain.terminal import log

Content = str | list[dict[str, Any]]  # text, or messages
_WHERE = f"{ABOUT}where"


@dataclass(frozen=True, eq=False)
class Prompt:
    """A group's completions all have this very object."""

    ids: list[int]
    content: Content
    room: int  # the most tokens of a completion
    columns: Mapping[str, Any] = field(default_factory=dict)
    where: str = ""
    images: tuple[PlacedImage, ...] = ()
    vision: Vision | None = None  # once it is in a batch, if any of the data has images


@dataclass(frozen=True)
class Prompts:
    arrays: Mapping[str, ArrayFile]
    seq_len: int
    max_completion_length: int
    images: StoredImages | None = None

    def __len__(self) -> int:
        return len(self.arrays["tokens_edges"]) - 1

    def __getitem__(self, index: int) -> Prompt:
        ids, row, where = (self._span(name, index) for name in ("tokens", "rows", _WHERE))
        columns, room = json.loads(row.tobytes()), min(self.max_completion_length, self.seq_len - len(ids))
        images = self.images[index] if self.images else ()
        return Prompt(ids.tolist(), columns.pop("prompt"), room, columns, json.loads(where.tobytes()), images)

    def _span(self, name: str, index: int) -> np.ndarray:
        start, stop = self.arrays[f"{name}_edges"][index : index + 2]
        return self.arrays[name][start:stop]


def collate_completions(
    prompts: Sequence[Prompt], completions: Sequence[Sequence[int]], targets: Sequence[Sequence[int]]
) -> dict[str, Any]:
    """A language model's batch. `targets` are the completions, with `NO_LOSS` for what was not sampled."""
    lengths = [len(prompt.ids) + len(ids) for prompt, ids in zip(prompts, completions, strict=True)]
    ids_BT = np.zeros((len(prompts), max(lengths)), np.int64)
    targets_BT = np.full_like(ids_BT, NO_LOSS)
    for row, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
        ids_BT[row, :length] = [*prompt.ids, *completions[row]]
        targets_BT[row, len(prompt.ids) - 1 : length - 1] = targets[row]
    arrays = {"input_ids": ids_BT, "targets": targets_BT, "scored": np.flatnonzero(targets_BT != NO_LOSS)}
    batch: dict[str, Any] = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if vision := prompts[0].vision:
        batch = vision.added_to(batch, [prompt.images for prompt in prompts])
    return batch | {"prompts": list(prompts)}


def collate_prompts(prompts: Sequence[Prompt], most: int | None = None) -> dict[str, Any]:
    """With made-up completions that fill their room, so that a pass can be measured before any is sampled."""
    made_up = [np.resize(prompt.ids, min(prompt.room, most or prompt.room)).tolist() for prompt in prompts]
    return collate_completions(prompts, made_up, made_up)


def _collate_with_images(vision: Vision, prompts: Sequence[Prompt]) -> dict[str, Any]:
    """Decodes them here, in a worker, for the sampler and the training pass alike."""
    decoded = vision.decoded(image for prompt in prompts for image in prompt.images)
    seeing = {
        prompt: replace(
            prompt, images=tuple(x._replace(content=decoded[x.key]) for x in prompt.images), vision=vision
        )
        for prompt in prompts
    }
    return collate_prompts([seeing[prompt] for prompt in prompts])


def encode_prompt(tokenizer: Tokenizer, text: str, is_chat: bool) -> np.ndarray:
    """Plain text begins as the tokenizer would begin it. A chat's template has seen to that."""
    adds_bos = not is_chat and tokenizer.adds_bos and not text.startswith(tokenizer.bos_token)
    return tokenizer.encode([tokenizer.bos_token + text if adds_bos else text])[0]


def end_tokens(tokenizer: Tokenizer, model_source: str | None) -> list[int]:
    """The tokenizer's, and those of the model's generation config. In bytes, a line's end."""
    path = model_source and fetch(model_source, "generation_config.json")
    ends = json.loads(path.read_bytes()).get("eos_token_id") if path else None
    ends = [ends] if isinstance(ends, int) else ends or []
    return [int(tokenizer.separator[-1]), *(token for token in ends if token < tokenizer.vocab_size)]


class PromptFormat(ImageRowFormat):
    columns = ("prompt",)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.tools: dict[str, Tool] = load_tools(self.purpose.task.tools)
        self.given_columns: dict[str, None] = {}  # of all the rows that were opened, in order
        schemas = [tool.schema for tool in self.tools.values()]
        self.variables = self.purpose.task.chat_template_kwargs | ({"tools": schemas} if schemas else {})

    @property
    def template(self) -> Template:
        return self._template_for(self.vision)

    def _template_for(self, vision: Vision | None) -> Template:
        if vision:
            return Template(self.tokenizer, vision.template, with_images=True)
        tokenizer = self.tokenizer
        return Template(tokenizer, tokenizer.tool_template if self.tools else tokenizer.chat_template)

    def open(self, selection: Selection) -> Corpus:
        settings = [self.tokenizer.recipe_template, self.variables]
        entry = self.entry_with_images(selection, "prompts", settings)
        facts, key, wanted = entry.facts, selection.key, self.purpose.task.max_completion_length
        counts = self._report(key, facts) | facts.get("image_counts", {})
        self.given_columns |= dict.fromkeys(facts["columns"])
        prompts = Prompts(entry.arrays, self.seq_len, wanted, StoredImages.of(entry))
        tokens, index = longest_span(entry.arrays["tokens_edges"])
        if tokens + wanted > self.seq_len:
            log.warning(
                f"{key}: within {self.seq_len:,} tokens, the longest prompt leaves a completion only "
                f"{prompts[index].room:,} of its {wanted:,}.{self.advice_on_length}"
            )
        stops = dict.fromkeys(facts["stop_tokens"] + end_tokens(self.tokenizer, self.purpose.model.source))
        heaviest = prompts[index]
        if prompts.images:  # in a batch, one prompt's images can meet another's length
            seeing = prompts[facts["most_seen"]]
            heaviest = replace(seeing, ids=seeing.ids + [0] * (tokens - len(seeing.ids)), room=heaviest.room)
        longest = Longest(tokens + heaviest.room, heaviest)
        return Corpus(
            prompts,
            entry.digest,
            facts["vocab_size"],
            facts["largest_token"],
            counts,
            tuple(stops),
            longest,
            has_images=bool(prompts.images),
        )

    def rows_of(self, source: Source, columns: Collection[str], reading: Reading) -> Iterator[Row]:
        """Of a table, only the columns that are asked for are read, and rewards may want any."""
        first = next(super().rows_of(source, columns, Reading(self.config.encoding)), None)
        return super().rows_of(source, [*columns, *(first.unread if first else ())], reading)

    def keys_of(self, samples: Any, index: int) -> tuple[int, int]:
        prompt = samples[index]
        ids = np.array([*prompt.ids, *(image.key for image in prompt.images)])
        return key_of(ids), key_of(ids, json.dumps(prompt.columns).encode())

    def shown(self, batch: Any) -> list[tuple[str, bool]]:
        return [(self.tokenizer.decode(batch["prompts"][0].ids), False)]

    @property
    def collate(self) -> Collate:
        return partial(_collate_with_images, self.vision) if self.vision else collate_prompts

    def conversations_in(self, fields: Fields) -> list[Conversation]:
        row = fields.row
        if "prompt" not in row.fields:
            raise row.error(f"the row needs a 'prompt': text, or messages. It has: {fields.names()}.")
        prompt = text_or_messages(fields, "prompt") if "prompt" in fields else ""
        if not isinstance(prompt, str):
            return [Conversation(prompt)]
        if not prompt.strip():
            raise fields.empty("prompt")
        return [Conversation(segments=[(prompt, False)], is_completion=True)]

    def build(self, vision: Vision | None, selection: Selection, writer: Writer) -> dict[str, Any]:
        findings, ends = Findings(), dict.fromkeys(("tokens", "rows", _WHERE), 0)
        columns: dict[str, None] = {}
        firsts: dict[str, str] = {}  # a row of each kind
        largest, template = 0, cache(partial(self._template_for, vision))  # plain text needs none
        images = vision and ImageWriter(writer, vision)
        for name in ends:
            writer.append(f"{name}_edges", np.array([0]))
        for rows in self.read(selection, self.columns, findings, partial(self._read, vision, template)):
            texts = (text for _, (_, text) in rows)
            for (row, (values, _)), text in zip(
                rows, images.expanded(texts) if images else texts, strict=True
            ):
                is_chat, part = (
                    not isinstance(values["prompt"], str),
                    enough_of(text.text, self.seq_len, self.tokenizer),
                )
                ids = encode_prompt(self.tokenizer, part, is_chat)
                kind = "too_long" if len(ids) >= self.seq_len else "chat" if is_chat else "text"
                findings.counts[kind] += 1
                firsts.setdefault(kind, row.where)
                if kind == "too_long":
                    continue
                if images:
                    images.append(in_tokens(text, self.tokenizer.encode_with_ends([part])[0][1]))
                columns |= dict.fromkeys(values)
                largest = int(ids.max(initial=largest))
                for name, array in zip(ends, (ids, _as_bytes(values), _as_bytes(row.where)), strict=True):
                    ends[name] += len(array)
                    writer.append(name, array)
                    writer.append(f"{name}_edges", np.array([ends[name]]))
        return (
            vars(findings)
            | (images.facts() if images else {})
            | {
                "firsts": firsts,
                "columns": [name for name in columns if name != "prompt"],
                "stop_tokens": template().stop_tokens(bool(self.tools)) if "chat" in firsts else [],
                "vocab_size": self.tokenizer.vocab_size,
                "largest_token": largest,
            }
        )

    def _read(
        self, vision: Vision | None, template: Callable[[], Template], fields: Fields
    ) -> tuple[dict[str, Any], Text]:
        """The row's columns, and its prompt as the model reads it."""
        row, chat = fields.row, self.placed(fields, self.conversations_in(fields)[0], vision)
        prompt = chat.messages or chat.segments[0][0]
        if isinstance(prompt, str) and (self.tools or self.variables):
            key = "task.tools" if self.tools else "task.chat_template_kwargs"
            raise row.error(f"{key} goes through the chat template, so 'prompt' must be messages, not text.")
        if not isinstance(prompt, str) and prompt[-1].is_reply:
            raise row.error("'prompt' ends with the assistant's message, which is the model's to write.")
        values = {name: fields.take(name) for name in row.fields}
        if isinstance(prompt, str):
            return values | {"prompt": prompt}, Text(prompt, [])
        turns = [message.fields for message in prompt]
        text = Text(self._rendered(row, template(), turns), [], tuple(chat.images))
        if chat.images:  # a reward gets their paths, and None for bytes
            paths = [
                None if isinstance(image.content, bytes) else str(image.content) for image in chat.images
            ]
            values |= {
                name: paths if name == "images" else paths[0] for name in IMAGE_COLUMNS if name in fields
            }
            turns = [in_parts(m.fields) if m.images else m.fields for m in prompt]
        return values | {"prompt": turns}, text

    def _rendered(self, row: Row, template: Template, messages: list[dict[str, Any]]) -> str:
        try:
            text = template.render(list(map(template.adapted, messages)), self.variables, prompt=True)
        except ShardtrainError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise row.error(f"the chat template fails on it: {type(error).__name__}: {error}") from error
        return row.string("the chat", text)

    def _report(self, key: str, facts: dict[str, Any]) -> dict[str, int]:
        counts, firsts = facts["counts"], facts["firsts"]
        kept, dropped = counts.get("text", 0) + counts.get("chat", 0), counts.get("too_long", 0)
        if dropped:
            problem = (
                f"{key}: {counted(dropped, 'prompt')} of {kept + dropped:,} dropped for leaving no room "
                f"within {self.seq_len:,} tokens (first at {firsts['too_long']}).{self.advice_on_length}"
            )
            if not kept:
                raise UserError(problem)
            log.warning(problem)
        if not kept:
            raise UserError(f"{key}: holds no prompt.")
        warn_of_findings(key, facts)
        return {"prompts": kept} | ({"dropped": dropped} if dropped else {})


def _as_bytes(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value, default=str).encode(), np.uint8)
