"""What the formats share whose rows may have images: finding out whether they do, and which files."""

import hashlib
import json
from abc import abstractmethod
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from shardtrain.data.formats.chat.conversations import IMAGE_COLUMNS, Conversation
from shardtrain.data.formats.chat.image_rows import has_image_column, has_placeholder, place_images
from shardtrain.data.formats.chat.vision import Vision
from shardtrain.data.formats.fields import Fields
from shardtrain.data.formats.findings import Findings
from shardtrain.data.formats.row_format import RowFormat
from shardtrain.data.preparing.cache import CacheEntry, Writer, cached, find
from shardtrain.data.preparing.files import Selection, signature
from shardtrain.data.preparing.tokenizer import CHAT_TEMPLATE_FILE
from shardtrain.errors import UserError
from shardtrain.hf.processor import Processor, has_processor
from shardtrain.storage import as_path


class _HasImages(Exception):
    """The rows cannot be read as text alone."""


class ImageRowFormat(RowFormat):
    columns: tuple[str, ...]
    vision: Vision | None = None
    """Once some files with images have been opened."""

    @abstractmethod
    def build(self, vision: Vision | None, selection: Selection, writer: Writer) -> dict[str, Any]:
        """Prepares the rows, and returns the entry's facts. Each conversation goes through `placed`."""

    @abstractmethod
    def conversations_in(self, fields: Fields) -> list[Conversation]: ...

    def earlier_entry(self, selection: Selection) -> CacheEntry | None:
        return None

    def entry_with_images(self, selection: Selection, kind: str, settings: list[Any]) -> CacheEntry:
        """Text takes one pass over the rows. Images take two, since the second depends on their files."""
        listed = [signature(selection.sources), kind, self.config.encoding]
        if not (find(self.config, "image_files", listed) and self._processor_source):
            with suppress(_HasImages):
                entry = self.earlier_entry(selection) or self.entry(
                    selection, kind, settings, partial(self.build, None)
                )
                if not (entry.facts["unread"].keys() & IMAGE_COLUMNS and self._processor_source):
                    return entry

        vision = self._open_vision()
        files = cached(self.config, "image_files", listed, partial(self._list_files, selection))
        settings = [settings, _state_of(files), vision.processor.identity(), vision.longest_side]
        return self.entry(selection, kind, settings, partial(self.build, vision))

    def placed(self, fields: Fields, conversation: Conversation, vision: Vision | None) -> Conversation:
        """With its images. A model that sees none ignores their column, unless the chat needs it."""
        if vision:
            placed = place_images(fields, conversation)
            for text in (*(each.content for each in placed.messages), *(text for text, _ in placed.segments)):
                vision.require_plain(text, fields.row.where)
            return placed
        is_needed = has_placeholder(fields, conversation)
        if (is_needed or has_image_column(fields)) and self._processor_source:
            raise _HasImages
        if is_needed:
            raise fields.row.error(
                "the chat has an image, and the model has no processor for images. Name a model that sees "
                "them in model.hf."
            )
        return conversation

    def save_preprocessing(self, folder: Path) -> None:
        if self.vision:
            self.vision.processor.save(folder)
            (folder / CHAT_TEMPLATE_FILE).write_text(self.vision.template, encoding="utf-8")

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

    def _list_files(self, selection: Selection, writer: Writer) -> dict[str, Any]:
        def paths_in(fields: Fields) -> list[str]:
            images = (x for each in self.conversations_in(fields) for x in place_images(fields, each).images)
            return [f"{image.content}\0" for image in images if not isinstance(image.content, bytes)]

        for rows in self.read(selection, self.columns, Findings(), paths_in):
            if paths := "".join(dict.fromkeys(path for _, own in rows for path in own)):
                writer.append("paths", np.frombuffer(paths.encode(), np.uint8))
        return {}


def _state_of(files: CacheEntry) -> str:
    """It changes when any of the listed files does."""
    digest = hashlib.sha256()
    paths = files.arrays["paths"][:].tobytes().decode().split("\0")[:-1] if files.arrays else []
    for path in paths:
        with suppress(UserError):  # preparing the rows says which of them has it
            digest.update(json.dumps(signature([as_path(path)])).encode())
    return digest.hexdigest()
