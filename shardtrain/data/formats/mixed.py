"""Samples of several formats in one batch. All of them teach the next token."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from shardtrain.data.formats.chat.samples import collate_chats, images_of
from shardtrain.data.formats.chat.vision import Vision
from shardtrain.data.samples import NO_LOSS, Collate, Samples


@dataclass(frozen=True)
class OfFormat:
    """Samples that say which of `MixedCollate`'s functions takes them."""

    samples: Samples
    format: int

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[int, Any]:
        return self.format, self.samples[index]


@dataclass(frozen=True)
class MixedCollate:
    """Each format collates its own samples. The rows are then padded alike, and put back in their order."""

    functions: Sequence[Collate]

    def __call__(self, samples: list[tuple[int, Any]]) -> dict[str, Any]:
        rows = {kind: [row for row, (own, _) in enumerate(samples) if own == kind] for kind, _ in samples}
        parts = {kind: self.functions[kind]([samples[row][1] for row in rows[kind]]) for kind in rows}
        if len(parts) == 1:
            return parts.popitem()[1]
        shape = len(samples), max(part["input_ids"].shape[1] for part in parts.values())
        batch: dict[str, Any] = {}
        for kind, part in parts.items():
            length = part["input_ids"].shape[1]
            for key, value in part.items():
                if getattr(value, "shape", None) != part["input_ids"].shape:
                    batch[key] = value
                    continue
                if key not in batch:
                    batch[key] = _blank(key, shape, value.dtype)
                padding = batch[key][rows[kind], : shape[1] - length]
                batch[key][rows[kind]] = torch.cat([value, padding], 1)
        return batch | {"scored": (batch["targets"] != NO_LOSS).flatten().nonzero().flatten()}


def mixed_collate(functions: Sequence[Collate]) -> Collate:
    """Images come last, since a batch needs one also where it has no chat."""
    vision = next((function for function in functions if isinstance(function, Vision)), None)
    collate = MixedCollate([collate_chats if function is vision else function for function in functions])
    return partial(_with_images, collate, vision) if vision else collate


def _with_images(collate: Collate, vision: Vision, samples: list[tuple[int, Any]]) -> dict[str, Any]:
    return vision.added_to(collate(samples), [images_of(sample) for _, sample in samples])


def _blank(key: str, shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
    """What padding holds, and the rows of a format that has no such field."""
    if key == "position_ids":
        return torch.arange(shape[1]).repeat(shape[0], 1)
    return torch.full(shape, {"targets": NO_LOSS, "attention_mask": 1}.get(key, 0), dtype=dtype)
