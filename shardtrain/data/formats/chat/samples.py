"""Tokenized chats, and the batches that they make."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from shardtrain.data.order.holdout import key_of
from shardtrain.data.preparing.cache import ArrayFile
from shardtrain.data.samples import NO_LOSS


class Chat(NamedTuple):
    tokens: np.ndarray
    in_reply: np.ndarray


@dataclass(frozen=True)
class Chats:
    tokens: ArrayFile
    in_reply: ArrayFile
    edges: ArrayFile
    continuations: ArrayFile | None = None
    """The samples that are of the same chat as the one before, if any are."""

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, index: int) -> Chat:
        span = slice(self.edges[index], self.edges[index + 1])
        return Chat(self.tokens[span], self.in_reply[span])


def keys_of_chat(chat: Chat) -> tuple[int, int]:
    """Hashes of its prompt, and of all of it."""
    return key_of(chat.tokens[: chat.in_reply.argmax()]), key_of(chat.tokens)


def collate_chats(chats: list[Chat]) -> dict[str, torch.Tensor]:
    batch = collate_packs([[chat] for chat in chats])
    del batch["position_ids"]
    return batch


def collate_packs(packs: list[list[Chat]]) -> dict[str, torch.Tensor]:
    shape = len(packs), max(sum(len(chat.tokens) for chat in pack) for pack in packs)
    input_ids, position_ids = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    targets = np.full(shape, NO_LOSS, np.int64)
    for row, pack in enumerate(packs):
        end = 0
        for tokens, in_reply in pack:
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
