"""A long run of tokens as samples for next-token prediction."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from shardtrain.data.formats.base import Format, Split
from shardtrain.data.order.holdout import hold_out_end
from shardtrain.data.preparing.cache import ArrayFile
from shardtrain.data.samples import Collate, Corpus
from shardtrain.errors import UserError


@dataclass(frozen=True)
class Stretch:
    """A part of a file of tokens."""

    file: ArrayFile
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, span: slice) -> np.ndarray:
        return self.file[self.start : self.stop][span]


class Windows:
    """Windows of `seq_len + 1` tokens that overlap by one, over files laid end to end."""

    def __init__(self, files: Sequence[ArrayFile | Stretch], seq_len: int, key: str) -> None:
        self._files, self.seq_len = files, seq_len
        *self._starts, tokens = accumulate(map(len, files), initial=0)
        if tokens <= seq_len:
            raise UserError(
                f"{key}: holds {tokens} tokens, and one sample takes {seq_len + 1}. "
                "Use more data or a smaller data.seq_len."
            )
        self._count = (tokens - 1) // seq_len
        self.counts = {"tokens": tokens, "tokens after the last whole sample": (tokens - 1) % seq_len}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> np.ndarray:
        if not 0 <= index < self._count:
            raise IndexError(index)
        size = self.seq_len + 1
        file = bisect_right(self._starts, index * self.seq_len) - 1
        start = index * self.seq_len - self._starts[file]
        window = self._files[file][start : start + size]
        while len(window) < size:
            file += 1
            window = np.concatenate([window, self._files[file][: size - len(window)]])
        return window


class WindowFormat(Format):
    """A format whose corpus is `Windows`."""

    def hold_out(self, corpora: list[Corpus], fraction: float) -> list[Split]:
        return [Split(*hold_out_end(corpus.samples, fraction)) for corpus in corpora]

    @property
    def collate(self) -> Collate:
        return collate_windows


def collate_windows(windows: list[np.ndarray]) -> dict[str, torch.Tensor]:
    tokens = np.array(windows)
    return {
        "input_ids": torch.from_numpy(tokens[:, :-1].astype(np.int64)),
        "targets": torch.from_numpy(tokens[:, 1:].astype(np.int64)),
    }
