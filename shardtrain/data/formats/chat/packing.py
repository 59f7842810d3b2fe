"""`data.pack`: several chats to a sample."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardtrain.config.schema.data import DataConfig
from shardtrain.data.formats.chat.samples import Chat
from shardtrain.data.preparing.cache import ArrayFile, Writer, cached
from shardtrain.data.samples import Samples

_CHATS_PACKED_TOGETHER = 1 << 16  # bounds the memory; more would hardly pack tighter


@dataclass(frozen=True)
class Packs:
    chats: Samples
    members: ArrayFile
    edges: ArrayFile

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, index: int) -> list[Chat]:
        return [
            self.chats[member] for member in self.members[self.edges[index] : self.edges[index + 1]].tolist()
        ]


def pack(chats: Samples, identity: Any, capacity: int, config: DataConfig) -> Packs:
    """Pack all of `chats` ahead of the run, so that the samples do not depend on the rank count."""

    def build(writer: Writer) -> dict[str, Any]:
        writer.append("edges", np.array([0]))
        for first in range(0, len(chats), _CHATS_PACKED_TOGETHER):
            indices = range(first, min(first + _CHATS_PACKED_TOGETHER, len(chats)))
            packs = best_fit([len(chats[index].tokens) for index in indices], capacity)
            writer.append("members", first + np.concatenate(packs))
            writer.append("edges", first + np.cumsum([len(members) for members in packs]))
        return {}

    return Packs(chats, **cached(config, "packs", [identity, capacity], build).arrays)


def best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Group the indices of `lengths`: longest first, each into the fullest pack that still has room."""
    packs: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # (room left, pack), sorted
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        tightest = bisect_left(rooms, (lengths[index], 0))
        if tightest == len(rooms):
            rooms.append((capacity, len(packs)))
            packs.append([])
        room, chosen = rooms.pop(tightest)
        packs[chosen].append(index)
        insort(rooms, (room - lengths[index], chosen))
    return sorted(sorted(members) for members in packs)
