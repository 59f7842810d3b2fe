"""What the formats share whose rows are conversations, with or without images."""

import hashlib
import json
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardtrain.data.formats.chat.conversations import IMAGE_COLUMNS, Conversation
from shardtrain.data.formats.chat.image_chats import ImageChats, ImageChatWriter, image_counts
from shardtrain.data.formats.chat.image_rows import has_image_column, has_placeholder, place_images
from shardtrain.data.formats.chat.rendering import Renderer
from shardtrain.data.formats.chat.samples import Chats, collate_chats
from shardtrain.data.formats.chat.tokenizing import ChatWriter
from shardtrain.data.formats.chat.vision import Vision
from shardtrain.data.formats.fields import Fields
from shardtrain.data.formats.findings import Findings
from shardtrain.data.formats.row_format import RowFormat, longest_span
from shardtrain.data.preparing.cache import CacheEntry, Writer, cached, find
from shardtrain.data.preparing.files import Selection, signature
from shardtrain.data.preparing.row import Row
from shardtrain.data.preparing.tokenizer import CHAT_TEMPLATE_FILE
from shardtrain.data.samples import Collate, Corpus, Longest
from shardtrain.errors import UserError
from shardtrain.hf.processor import Processor, has_processor
from shardtrain.storage import as_path


class ChatRow(NamedTuple):
    conversations: list[Conversation]


class _HasImages(Exception):
    """The rows cannot be read as text alone."""


class ConversationFormat(RowFormat):
    columns: tuple[str, ...]
    splits_chats = True
    vision: Vision | None = None
    """Once some files with images have been opened."""

    @abstractmethod
    def read_row(self, fields: Fields) -> Any:
        """A named tuple that has the row's `conversations`."""

    @abstractmethod
    def write(self, some_rows: Iterator[list[tuple[Row, Any]]], chats: ChatWriter) -> dict[str, Any]:
        """Stores the samples of the rows, each with what `read_row` made of it. Returns the entry's facts."""

    @abstractmethod
    def report(self, key: str, facts: dict[str, Any]) -> dict[str, int]:
        """Tells the user what is not trained on, and returns the counts under names for people."""

    def earlier_entry(self, selection: Selection) -> CacheEntry | None:
        return None

    def open_chats(self, selection: Selection, kind: str, settings: list[Any]) -> Corpus:
        """Its samples are `Chats`."""
        entry = self._entry_of_chats(selection, kind, settings)
        facts, counts = entry.facts, self.report(selection.key, entry.facts)
        tokens, index = longest_span(entry.arrays["edges"])
        if has_images := "most_seen" in facts:
            chats: Any = ImageChats(**entry.arrays)
            longest = chats.padded(facts["most_seen"], tokens)
        else:
            longest = (chats := Chats(**entry.arrays))[index]
        return Corpus(
            chats,
            entry.digest,
            facts["vocab_size"],
            facts["largest_token"],
            counts | image_counts(facts["counts"]),
            tuple(facts["stop_tokens"]),
            Longest(tokens, longest),
            has_images=has_images,
        )

    @property
    def collate_chats(self) -> Collate:
        return self.vision or collate_chats

    def save_preprocessing(self, folder: Path) -> None:
        if self.vision:
            self.vision.processor.save(folder)
            (folder / CHAT_TEMPLATE_FILE).write_text(self.vision.template, encoding="utf-8")

    def _entry_of_chats(self, selection: Selection, kind: str, settings: list[Any]) -> CacheEntry:
        """Text takes one pass over the rows. Images take two, since the second depends on their files."""
        listed = [signature(selection.sources), kind, self.config.encoding]
        if not (find(self.config, "image_files", listed) and self._processor_source):
            with suppress(_HasImages):
                entry = self.earlier_entry(selection) or self.entry(selection, kind, settings, self._build)
                if not (entry.facts["unread"].keys() & IMAGE_COLUMNS and self._processor_source):
                    return entry

        vision = self._open_vision()
        files = cached(self.config, "image_files", listed, lambda writer: self._list_files(selection, writer))
        settings = [settings, _state_of(files), vision.processor.identity(), vision.longest_side]
        return self.entry(selection, kind, settings, self._build_with_images)

    @cached_property
    def _processor_source(self) -> str | None:
        config = self.config
        sources = [self.purpose.model.source, config.tokenizer if config.tokenizer != "bytes" else None]
        return config.image_processor or next(filter(has_processor, filter(None, sources)), None)

    def _open_vision(self) -> Vision:
        config = self.config
        for key in ("pack", "mask_documents"):  # a model counts an image's positions in its own way
            if getattr(config, key):
                raise UserError(f"data.{key}: chats with images cannot be packed. Set data.{key}: false.")
        if self.vision is None:
            assert self._processor_source is not None
            trusted = self.purpose.model.trust_remote_code
            processor = Processor(self._processor_source, config.image_args, trusted)
            self.vision = Vision(processor, self.tokenizer, config.max_image_size)
        return self.vision

    def _build(self, selection: Selection, writer: Writer) -> dict[str, Any]:
        renderer = Renderer(self.tokenizer, self.splits_chats and self.config.split_chats)
        chats = ChatWriter(writer, self.tokenizer, self.seq_len, renderer)
        return self.write(self.read(selection, self.columns, chats.findings, self._read_text), chats)

    def _build_with_images(self, selection: Selection, writer: Writer) -> dict[str, Any]:
        vision = self._open_vision()
        renderer = Renderer(self.tokenizer, self.splits_chats and self.config.split_chats, vision.template)
        chats = ImageChatWriter(writer, self.tokenizer, self.seq_len, renderer, vision)
        return self.write(self.read(selection, self.columns, chats.findings, self._read_with_images), chats)

    def _list_files(self, selection: Selection, writer: Writer) -> dict[str, Any]:
        for rows in self.read(selection, self.columns, Findings(), self._read_with_images):
            images = (x.content for _, read in rows for each in read.conversations for x in each.images)
            paths = dict.fromkeys(f"{path}\0" for path in images if not isinstance(path, bytes))
            if paths:
                writer.append("paths", np.frombuffer("".join(paths).encode(), np.uint8))
        return {}

    def _read_text(self, fields: Fields) -> Any:
        read = self.read_row(fields)
        is_needed = any(has_placeholder(fields, each) for each in read.conversations)
        if (is_needed or has_image_column(fields)) and self._processor_source:
            raise _HasImages
        if is_needed:
            raise fields.row.error(
                "the chat has an image, and the model has no processor for images. Name a model that sees "
                "them in model.hf."
            )
        return read

    def _read_with_images(self, fields: Fields) -> Any:
        read = self.read_row(fields)
        return read._replace(conversations=[place_images(fields, each) for each in read.conversations])


def _state_of(files: CacheEntry) -> str:
    """It changes when any of the listed files does."""
    digest = hashlib.sha256()
    paths = files.arrays["paths"][:].tobytes().decode().split("\0")[:-1] if files.arrays else []
    for path in paths:
        with suppress(UserError):  # preparing the rows says which of them has it
            digest.update(json.dumps(signature([as_path(path)])).encode())
    return digest.hexdigest()
