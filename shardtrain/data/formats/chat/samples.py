"""Tokenized chats, and the batches that they make."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from shardtrain.data.order.holdout import key_of
from shardtrain.data.preparing.cache import ArrayFile
from shardtrain.data.samples import NO_LOSS


class Chat(NamedTuple):
    tokens: np.ndarray
    in_reply: np.ndarray

    def cut(self, length: int) -> "Chat":
        return Chat(self.tokens[:length], self.in_reply[:length])


class PlacedImage(NamedTuple):
    content: Any
    """Its path, its bytes, or once it is decoded, Pillow's image."""
    key: int
    """A hash of its file."""
    size: tuple[int, int]
    """As the processor gets it."""
    start: int
    stop: int
    """Of its tokens in the chat."""

    def moved(self, tokens: int) -> "PlacedImage":
        return self._replace(start=self.start + tokens, stop=self.stop + tokens)


class ImageChat(NamedTuple):
    """Its images are decoded when it goes into a batch."""

    tokens: np.ndarray
    in_reply: np.ndarray
    images: tuple[PlacedImage, ...]

    def cut(self, length: int) -> "ImageChat":
        """Before an image that would be split."""
        length = min([length, *(image.start for image in self.images if image.stop > length)])
        kept = tuple(image for image in self.images if image.stop <= length)
        return ImageChat(self.tokens[:length], self.in_reply[:length], kept)


AnyChat = Chat | ImageChat


def images_of(chat: AnyChat) -> tuple[PlacedImage, ...]:
    return chat.images if isinstance(chat, ImageChat) else ()


@dataclass(frozen=True)
class Chats:
    tokens: ArrayFile
    in_reply: ArrayFile
    edges: ArrayFile
    continuations: ArrayFile | None = None
    """The samples that are of the same chat as the one before, if any are."""

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, index: int) -> AnyChat:
        span = slice(self.edges[index], self.edges[index + 1])
        return Chat(self.tokens[span], self.in_reply[span])


def keys_of_chat(chat: AnyChat) -> tuple[int, int]:
    """Hashes of its prompt, and of all of it."""

    def key(length: int) -> int:
        part = chat.cut(length)
        seen = [image.key for image in images_of(part)]
        return key_of(np.array([key_of(part.tokens), *seen])) if seen else key_of(part.tokens)

    return key(int(chat.in_reply.argmax())), key(len(chat.tokens))


def collate_chats(chats: Sequence[AnyChat]) -> dict[str, torch.Tensor]:
    batch = collate_packs([[chat] for chat in chats])
    del batch["position_ids"]
    return batch


def collate_packs(packs: Sequence[Sequence[AnyChat]]) -> dict[str, torch.Tensor]:
    shape = len(packs), max(sum(len(chat.tokens) for chat in pack) for pack in packs)
    input_ids, position_ids = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    targets = np.full(shape, NO_LOSS, np.int64)
    for row, pack in enumerate(packs):
        end = 0
        for tokens, in_reply in (chat[:2] for chat in pack):
            start, end = end, end + len(tokens)
            input_ids[row, start:end] = tokens
            position_ids[row, start:end] = np.arange(len(tokens))
            np.copyto(targets[row, start : end - 1], tokens[1:], where=in_reply[1:])
        position_ids[row, end:] = np.arange(shape[1] - end)
    return {
        "input_ids": torch.from_numpy(input_ids),
        "targets": torch.from_numpy(targets),
        "scored": torch.from_numpy(np.flatnonzero(targets != NO_LOSS)),
        "position_ids": torch.from_numpy(position_ids),
    }
