"""The `text` format for masked-language modelling."""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import torch

from shardtrain.data.formats.base import Split
from shardtrain.data.formats.tables import FramedFormat
from shardtrain.data.formats.text import TextFormat
from shardtrain.data.preparing.files import Selection
from shardtrain.data.samples import NO_LOSS, Collate, Corpus, Samples
from shardtrain.errors import UserError

# Of the tokens to predict, as in BERT. The rest stay as they are.
_MASKED, _REPLACED = 0.8, 0.1


@dataclass(frozen=True)
class MaskedWindows:
    """Each fetch draws a new mask, from the generator that the loader has seeded for the sample and epoch."""

    windows: Samples
    frame: tuple[np.ndarray, np.ndarray]
    is_ordinary: np.ndarray  # for each id: it is no special token
    ordinary: np.ndarray
    mask_id: int
    probability: float

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        before, after = self.frame
        ids = np.concatenate([before, self.windows[index][:-1], after]).astype(np.int64)
        places = np.flatnonzero(self.is_ordinary[ids])
        chosen = np.random.permutation(places)[: max(1, round(self.probability * len(places)))]
        labels = np.full_like(ids, NO_LOSS)
        labels[chosen] = ids[chosen]
        lots = np.random.random_sample(len(chosen))
        ids[chosen] = np.select(
            [lots < _MASKED, lots < _MASKED + _REPLACED],
            [self.mask_id, np.random.choice(self.ordinary, len(chosen))],
            ids[chosen],
        )
        return ids, labels


class MaskedTextFormat(FramedFormat, TextFormat):
    draws = True

    def open(self, selection: Selection) -> Corpus:
        tokenizer, mask_id = self.tokenizer, self.tokenizer.mask_id
        if (room := self.seq_len - sum(map(len, tokenizer.frame))) < 1:
            raise UserError(f"data.seq_len: {self.seq_len} leaves no room beside the special tokens.")
        unframed = self.config.model_copy(update={"seq_len": room, "add_bos": False})
        corpus = TextFormat(unframed, tokenizer, self.purpose).open(selection)
        is_ordinary = ~np.isin(np.arange(tokenizer.vocab_size), tokenizer.special_ids)
        ordinary, probability = np.flatnonzero(is_ordinary), self.purpose.task.mask_probability
        masked = MaskedWindows(corpus.samples, tokenizer.frame, is_ordinary, ordinary, mask_id, probability)
        written = [corpus.largest_token or 0, mask_id, ordinary[-1], *np.concatenate(tokenizer.frame)]
        return replace(corpus, samples=masked, largest_token=int(max(written)))

    def hold_out(self, corpora: list[Corpus], fraction: float) -> list[Split]:
        masked: list[Any] = [corpus.samples for corpus in corpora]
        plain = [replace(corpus, samples=each.windows) for corpus, each in zip(corpora, masked, strict=True)]
        return [
            Split(replace(each, windows=split.train), replace(each, windows=split.held_out))
            for each, split in zip(masked, super().hold_out(plain, fraction), strict=True)
        ]

    def shown(self, batch: Any) -> list[tuple[str, bool]]:
        decode, pieces = self.tokenizer.decode, []
        tokens = zip(batch["input_ids"][0].tolist(), batch["labels"][0].tolist(), strict=True)
        for is_scored, run in groupby(tokens, lambda token: token[1] != NO_LOSS):
            ids, labels = map(list, zip(*run, strict=True))
            pieces.append((f"{decode(ids)} → {decode(labels)}" if is_scored else decode(ids), is_scored))
        return pieces

    @property
    def collate(self) -> Collate:
        return collate_masked


def collate_masked(samples: list[tuple[np.ndarray, np.ndarray]]) -> dict[str, torch.Tensor]:
    ids, labels = (torch.from_numpy(np.array(column)) for column in zip(*samples, strict=True))
    return {"input_ids": ids, "labels": labels}
