"""`preferences` as a reward model reads them: each side whole, in the tokens that its users will give it."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from shardtrain.data.formats.chat.conversations import Conversation
from shardtrain.data.formats.chat.image_rows import has_placeholder
from shardtrain.data.formats.chat.preference_rows import COLUMNS, SIDES, read_preference
from shardtrain.data.formats.chat.template import Template
from shardtrain.data.formats.fields import Fields, decoded
from shardtrain.data.formats.tables import TableFormat, Texts, TextWriter, longest_text, model_inputs
from shardtrain.data.order.holdout import key_of
from shardtrain.data.preparing.cache import ArrayFile, Writer
from shardtrain.data.preparing.files import Selection
from shardtrain.data.preparing.row import Row
from shardtrain.data.samples import Collate, Corpus, content_hash
from shardtrain.errors import ShardtrainError, UserError

_LARGEST_MARGIN = 1e6


class _Written(NamedTuple):
    texts: list[str]  # one for each of `SIDES`
    is_chat: bool
    margin: float
    prompt_key: int


class RewardPair(NamedTuple):
    chosen: np.ndarray
    rejected: np.ndarray
    margin: float


@dataclass(frozen=True)
class RewardPairs:
    texts: Texts
    margins: ArrayFile
    prompt_keys: ArrayFile

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> RewardPair:
        chosen, rejected = self.texts[index]
        return RewardPair(chosen, rejected, self.margins[index].item())


class RewardPairFormat(TableFormat):
    regression = True  # the head has one output

    def open(self, selection: Selection) -> Corpus:
        settings = [self.tokenizer.recipe_template, self.config.overlong]
        entry = self.entry(selection, "reward_pairs", settings, self._build)
        counts, arrays = self.report(selection.key, entry.facts), entry.arrays
        texts = Texts(arrays["tokens"], arrays["text_edges"], arrays["row_edges"])
        samples = RewardPairs(texts, arrays["margins"], arrays["prompt_keys"])
        return Corpus(
            samples,
            entry.digest,
            self.tokenizer.vocab_size,
            entry.facts["largest_token"],
            counts,
            longest=longest_text(entry, samples),
        )

    def keys_of(self, samples: Any, index: int) -> tuple[int, int]:
        return int(samples.prompt_keys[index]), key_of(samples[index].chosen)

    def shown(self, batch: Any) -> list[tuple[str, bool]]:
        rows = zip(SIDES, batch["input_ids"], batch["attention_mask"].bool(), strict=True)
        return [
            (f"{side}:\n{self.tokenizer.decode(ids[mask].tolist())}\n", False) for side, ids, mask in rows
        ]

    @property
    def collate(self) -> Collate:
        return partial(collate_reward_pairs, pad_id=self.tokenizer.pad_id)

    def _build(self, selection: Selection, writer: Writer) -> dict[str, Any]:
        texts, limit = TextWriter(writer), self.seq_len
        notes = texts.findings.notes
        for rows in self.read(selection, (*COLUMNS, "margin"), texts.findings, self._read):
            for row, written in rows:
                # A template writes its own special tokens.
                pair = self.tokenizer.framed(written.texts, limit, add_special_tokens=not written.is_chat)
                is_cut = any(side.was_cut for side in pair)
                if is_cut and self.config.overlong == "drop":
                    notes.add(f"dropped for having more than {limit} tokens.", row.where)
                elif np.array_equal(pair[0].ids, pair[1].ids):
                    why = f"not differing in {limit} tokens" if is_cut else "having the same reply twice"
                    notes.add(f"dropped for {why}.", row.where)
                else:
                    texts.append(row, pair)
                    writer.append("margins", np.array([written.margin], np.float32))
                    writer.append("prompt_keys", np.array([written.prompt_key], np.int64))
        dropped = [f"{first} is {note}" for note, (_, first) in notes.items() if note.startswith("dropped")]
        if dropped and not texts.findings.counts["rows"]:
            raise UserError(f"{selection.key}: none of its pairs is left. {' '.join(dropped)}")
        return texts.facts()

    def _read(self, fields: Fields) -> _Written:
        margin, sides = decoded(fields.take("margin") or 0), read_preference(fields).conversations
        if not isinstance(margin, int | float) or not abs(margin) <= _LARGEST_MARGIN:
            raise fields.row.error(f"'margin' must be a number, such as 0.5, not {margin!r:.60}.")
        if any(has_placeholder(fields, side) for side in sides):
            raise fields.row.error("the chat has an image, and a reward model reads text only.")
        prompt = sides[0].segments[:1], [each.fields for each in sides[0].messages if not each.trained]
        texts = [fields.row.string("the chat", self._text(fields.row, side)) for side in sides]
        return _Written(texts, not sides[0].segments, margin, content_hash(prompt))

    def _text(self, row: Row, conversation: Conversation) -> str:
        """Only what the template makes of a chat: the reward is read at its last token."""
        if conversation.segments:
            end = "" if len(self.tokenizer.frame[1]) else self.tokenizer.eos_token
            return "".join(text for text, _ in conversation.segments).removesuffix(end) + end
        template = self._tool_template if "tools" in conversation.variables else self._template
        try:
            turns = [template.adapted(message.fields) for message in conversation.messages]
            return template.render(turns, conversation.variables)
        except ShardtrainError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise row.error(f"the chat template fails on this chat: {error!r}") from error

    @cached_property
    def _template(self) -> Template:
        return Template(self.tokenizer, self.tokenizer.chat_template)

    @cached_property
    def _tool_template(self) -> Template:
        return Template(self.tokenizer, self.tokenizer.tool_template)


def collate_reward_pairs(pairs: list[RewardPair], pad_id: int) -> dict[str, torch.Tensor]:
    chosen, rejected, margins = zip(*pairs, strict=True)
    return model_inputs([*chosen, *rejected], pad_id) | {"margin": torch.tensor(margins)}
