"""How samples with images are stored.

The cache has their tokens, each image's among them, and no pixels. A file stays where it is, and bytes that
came in a row are kept as they came.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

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
from shardtrain.data.preparing.cache import ABOUT, ArrayFile, CacheEntry, Writer
from shardtrain.data.preparing.tokenizer import Tokenizer
from shardtrain.storage import as_path

_DESCRIPTIONS, _EDGES, _CONTENTS = (f"{ABOUT}image_{name}" for name in ("descriptions", "edges", "contents"))
_THREADS = 8  # each holds a decoded image
_SIZES_REMEMBERED = 4096


@dataclass(frozen=True)
class StoredImages:
    """Each sample's."""

    descriptions: ArrayFile
    """JSON, from edge to edge."""
    edges: ArrayFile
    contents: ArrayFile | None

    @classmethod
    def of(cls, entry: CacheEntry) -> "StoredImages | None":
        descriptions, edges, contents = map(entry.arrays.get, (_DESCRIPTIONS, _EDGES, _CONTENTS))
        return cls(descriptions, edges, contents) if descriptions and edges else None

    def __getitem__(self, index: int) -> tuple[PlacedImage, ...]:
        described = json.loads(self.descriptions[slice(*self.edges[index : index + 2])].tobytes())
        return tuple(
            PlacedImage(self._content(place), key, (width, height), start, stop)
            for place, key, (width, height), start, stop in described
        )

    def _content(self, place: str | list[int]) -> Any:
        if isinstance(place, str):
            return as_path(place)
        assert self.contents is not None
        return self.contents[slice(*place)].tobytes()


class ImageWriter:
    """Checks images, and stores them as `StoredImages` reads them."""

    def __init__(self, writer: Writer, vision: Vision) -> None:
        self._writer, self._vision = writer, vision
        self._expansions = lru_cache(_SIZES_REMEMBERED)(vision.processor.expansions)
        self._spans: dict[int, tuple[int, int]] = {}  # of the stored contents, by their keys
        self._counts = Counter[str]()
        self._most_seen = (0, 0)  # the tokens of a sample's images, and that sample
        writer.append(_EDGES, np.array([0]))

    def expanded(self, texts: Iterable[Text]) -> Iterator[Text]:
        with ThreadPoolExecutor(_THREADS) as pool:
            return iter(list(pool.map(partial(self._vision.expanded, expansions=self._expansions), texts)))

    def append(self, images: Sequence[PlacedImage]) -> None:
        """Those of the next sample."""
        counts, tokens = self._counts, sum(image.stop - image.start for image in images)
        described = json.dumps([(self._place_of(image), *image[1:]) for image in images]).encode()
        self._most_seen = max(self._most_seen, (tokens, counts["samples"]))
        counts.update(samples=1, images=len(images), tokens=tokens, described=len(described))
        self._writer.append(_DESCRIPTIONS, np.frombuffer(described, np.uint8))
        self._writer.append(_EDGES, np.array([counts["described"]]))
        self._writer.append(
            "image_keys", np.array([image.key for image in images], np.int64)
        )  # for the digest

    def facts(self) -> dict[str, Any]:
        counts = {"images": self._counts["images"], "tokens of images": self._counts["tokens"]}
        return {"most_seen": self._most_seen[1], "image_counts": counts}

    def _place_of(self, image: PlacedImage) -> Any:
        if not isinstance(image.content, bytes):
            return str(image.content)
        if image.key not in self._spans:
            self._spans[image.key] = self._counts["bytes"], self._counts["bytes"] + len(image.content)
            self._counts["bytes"] += len(image.content)
            self._writer.append(_CONTENTS, np.frombuffer(image.content, np.uint8))
        return self._spans[image.key]


@dataclass(frozen=True, kw_only=True)
class ImageChats(Chats):
    images: StoredImages

    def __getitem__(self, index: int) -> ImageChat:
        return ImageChat(*super().__getitem__(index)[:2], self.images[index])

    def padded(self, index: int, tokens: int) -> ImageChat:
        """For an estimate of memory: in a batch, one chat's images can meet another's length."""
        chat = self[index]
        more = (0, tokens - len(chat.tokens))
        return ImageChat(np.pad(chat.tokens, more), np.pad(chat.in_reply, more), chat.images)


class ImageChatWriter(ChatWriter):
    def __init__(
        self, writer: Writer, tokenizer: Tokenizer, seq_len: int, renderer: Renderer, vision: Vision
    ) -> None:
        super().__init__(writer, tokenizer, seq_len, renderer)
        self._images = ImageWriter(writer, vision)

    def tokenized(self, rows: list[list[Text]]) -> list[list[AnyChat]]:
        expanded = self._images.expanded(text for texts in rows for text in texts)
        return super().tokenized([[next(expanded) for _ in texts] for texts in rows])

    def append(self, chat: AnyChat) -> None:
        self._images.append(images_of(chat))
        super().append(chat)

    def facts(self) -> dict[str, Any]:
        return super().facts() | self._images.facts()

    def _sample(self, text: Text, tokens: np.ndarray, ends: np.ndarray) -> AnyChat:
        in_reply, images = super()._sample(text, tokens, ends).in_reply, in_tokens(text, ends)
        for image in images:
            in_reply[image.start : image.stop] = False
        return ImageChat(tokens, in_reply, images)
