"""What the formats share whose rows are conversations, with or without images."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardtrain.data.formats.chat.conversations import Conversation
from shardtrain.data.formats.chat.image_chats import ImageChats, ImageChatWriter, StoredImages
from shardtrain.data.formats.chat.image_format import ImageRowFormat
from shardtrain.data.formats.chat.rendering import Renderer
from shardtrain.data.formats.chat.samples import Chats, collate_chats
from shardtrain.data.formats.chat.tokenizing import ChatWriter
from shardtrain.data.formats.chat.vision import Vision
from shardtrain.data.formats.fields import Fields
from shardtrain.data.formats.row_format import longest_span
from shardtrain.data.preparing.cache import Writer
from shardtrain.data.preparing.files import Selection
from shardtrain.data.preparing.row import Row
from shardtrain.data.samples import Collate, Corpus, Longest


class ChatRow(NamedTuple):
    conversations: list[Conversation]


class ConversationFormat(ImageRowFormat):
    splits_chats = True

    @abstractmethod
    def read_row(self, fields: Fields) -> Any:
        """A named tuple that has the row's `conversations`."""

    @abstractmethod
    def write(self, some_rows: Iterator[list[tuple[Row, Any]]], chats: ChatWriter) -> dict[str, Any]:
        """Stores the samples of the rows, each with what `read_row` made of it. Returns the entry's facts."""

    @abstractmethod
    def report(self, key: str, facts: dict[str, Any]) -> dict[str, int]:
        """Tells the user what is not trained on, and returns the counts under names for people."""

    def open_chats(self, selection: Selection, kind: str, settings: list[Any]) -> Corpus:
        """Its samples are `Chats`."""
        entry = self.entry_with_images(selection, kind, settings)
        facts, counts = entry.facts, self.report(selection.key, entry.facts)
        tokens, index = longest_span(entry.arrays["edges"])
        if images := StoredImages.of(entry):
            chats: Any = ImageChats(
                **{n: x for n, x in entry.arrays.items() if "image" not in n}, images=images
            )
            longest = chats.padded(facts["most_seen"], tokens)
        else:
            longest = (chats := Chats(**entry.arrays))[index]
        return Corpus(
            chats,
            entry.digest,
            facts["vocab_size"],
            facts["largest_token"],
            counts | facts.get("image_counts", {}),
            tuple(facts["stop_tokens"]),
            Longest(tokens, longest),
            has_images=bool(images),
        )

    @property
    def collate_chats(self) -> Collate:
        return self.vision or collate_chats

    def build(self, vision: Vision | None, selection: Selection, writer: Writer) -> dict[str, Any]:
        def read(fields: Fields) -> Any:
            row = self.read_row(fields)
            return row._replace(
                conversations=[self.placed(fields, each, vision) for each in row.conversations]
            )

        renderer = Renderer(
            self.tokenizer, self.splits_chats and self.config.split_chats, vision.template if vision else None
        )
        settings = writer, self.tokenizer, self.seq_len, renderer
        chats = ImageChatWriter(*settings, vision) if vision else ChatWriter(*settings)
        return self.write(self.read(selection, self.columns, chats.findings, read), chats)

    def conversations_in(self, fields: Fields) -> list[Conversation]:
        return self.read_row(fields).conversations
