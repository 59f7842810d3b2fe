"""Chats with images: how they are stored.

The cache has their tokens, each image's among them, and no pixels. A file stays where it is, and bytes that
came in a row are kept as they came.
"""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from shardtrain.data.formats.chat.conversations import Conversation
from shardtrain.data.formats.chat.rendering import Renderer, Text
from shardtrain.data.formats.chat.samples import (
    AnyChat,
    Chats,
    ImageChat,
    PlacedImage,
    images_of,
)
from shardtrain.data.formats.chat.tokenizing import ChatWriter
from shardtrain.data.formats.chat.vision import Vision, in_tokens
from shardtrain.data.preparing.cache import ArrayFile, Writer
from shardtrain.data.preparing.row import Row
from shardtrain.data.preparing.tokenizer import Tokenizer
from shardtrain.storage import as_path

_THREADS = 8  # each holds a decoded image
_SIZES_REMEMBERED = 4096


@dataclass(frozen=True, kw_only=True)
class ImageChats(Chats):
    about_images: ArrayFile
    """JSON for each sample."""
    about_image_edges: ArrayFile
    about_image_bytes: ArrayFile | None = None
    image_keys: ArrayFile | None = None
    """Only for the digest."""

    def __getitem__(self, index: int) -> AnyChat:
        start, stop = self.about_image_edges[index : index + 2]
        images = tuple(
            PlacedImage(self._content(place), key, (width, height), first, last)
            for place, key, (width, height), first, last in json.loads(
                self.about_images[start:stop].tobytes()
            )
        )
        return ImageChat(*super().__getitem__(index)[:2], images)

    def padded(self, index: int, tokens: int) -> AnyChat:
        """For an estimate of memory: one chat's images can meet another's length, in a batch."""
        chat = self[index]
        more = (0, tokens - len(chat.tokens))
        return ImageChat(np.pad(chat.tokens, more), np.pad(chat.in_reply, more), images_of(chat))

    def _content(self, place: str | list[int]) -> Any:
        if isinstance(place, str):
            return as_path(place)
        assert self.about_image_bytes is not None
        return self.about_image_bytes[slice(*place)].tobytes()


class ImageChatWriter(ChatWriter):
    """Stores samples as `ImageChats` reads them."""

    def __init__(
        self, writer: Writer, tokenizer: Tokenizer, seq_len: int, renderer: Renderer, vision: Vision
    ) -> None:
        super().__init__(writer, tokenizer, seq_len, renderer)
        self._vision = vision
        self._expansions = lru_cache(_SIZES_REMEMBERED)(vision.processor.expansions)
        self._spans: dict[int, tuple[int, int]] = {}  # of the stored bytes, by their key
        self._byte_count = self._json_count = 0
        self._most_seen = (0, 0)  # its images' tokens, and the sample
        writer.append("about_image_edges", np.array([0]))

    def rendered(self, row: Row, *conversations: Conversation) -> list[Text]:
        for each in conversations:
            for text in (
                *(message.content for message in each.messages),
                *(text for text, _ in each.segments),
            ):
                self._vision.require_plain(text, row.where)
        return super().rendered(row, *conversations)

    def tokenized(self, rows: list[list[Text]]) -> list[list[AnyChat]]:
        def expanded(texts: list[Text]) -> list[Text]:
            return [self._vision.expanded(text, self._expansions) for text in texts]

        with ThreadPoolExecutor(_THREADS) as pool:
            return super().tokenized(list(pool.map(expanded, rows)))

    def append(self, chat: AnyChat) -> None:
        images, counts = images_of(chat), self.findings.counts
        tokens = sum(image.stop - image.start for image in images)
        self._most_seen = max(self._most_seen, (tokens, counts["kept"]))
        counts.update(images=len(images), image_tokens=tokens)
        about = json.dumps([(self._place_of(image), *image[1:]) for image in images]).encode()
        self._json_count += len(about)
        self._writer.append("about_images", np.frombuffer(about, np.uint8))
        self._writer.append("about_image_edges", np.array([self._json_count]))
        self._writer.append("image_keys", np.array([image.key for image in images], np.int64))
        super().append(chat)

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"most_seen": self._most_seen[1]}

    def _sample(self, text: Text, tokens: np.ndarray, ends: np.ndarray) -> AnyChat:
        in_reply, images = super()._sample(text, tokens, ends).in_reply, in_tokens(text, ends)
        for image in images:
            in_reply[image.start : image.stop] = False
        return ImageChat(tokens, in_reply, images)

    def _place_of(self, image: PlacedImage) -> Any:
        if not isinstance(image.content, bytes):
            return str(image.content)
        if image.key not in self._spans:
            self._spans[image.key] = self._byte_count, self._byte_count + len(image.content)
            self._byte_count += len(image.content)
            self._writer.append("about_image_bytes", np.frombuffer(image.content, np.uint8))
        return self._spans[image.key]


def image_counts(counts: Mapping[str, int]) -> dict[str, int]:
    """Under names for people."""
    return (
        {"images": counts["images"], "tokens of images": counts["image_tokens"]}
        if counts.get("images")
        else {}
    )
