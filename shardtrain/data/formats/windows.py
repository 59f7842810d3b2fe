"""A long run of tokens as samples for next-token prediction."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch

from shardtrain.data.formats.base import Format, Split
from shardtrain.data.order.holdout import hold_out_end
from shardtrain.data.preparing.cache import ArrayFile
from shardtrain.data.samples import NO_LOSS, Collate, Corpus
from shardtrain.errors import UserError


class Tokens(Protocol):
    """A run of tokens, of which only the slices that are asked for are read."""

    def __len__(self) -> int: ...
    def __getitem__(self, span: slice, /) -> Any: ...


@dataclass(frozen=True)
class Stretch:
    """A part of a run of tokens."""

    tokens: Tokens
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        return self.tokens[self.start + start : self.start + stop]


class Joined:
    """Runs of tokens laid end to end."""

    def __init__(self, parts: Iterable[Tokens]) -> None:
        self._parts = [part for part in parts if len(part)]
        *self._starts, self._length = accumulate(map(len, self._parts), initial=0)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(self._length)
        first, last = bisect_right(self._starts, start) - 1, bisect_right(self._starts, stop - 1) - 1
        slices = [
            self._parts[part][max(0, start - self._starts[part]) : stop - self._starts[part]]
            for part in range(first, last + 1)
        ]
        return slices[0] if first == last else np.concatenate(slices)


@dataclass(frozen=True)
class Marked:
    """For `mask_documents`: a slice has a second column, which is 1 where a document begins."""

    tokens: Tokens
    starts: ArrayFile | None
    shift: int = 0
    """From a start to the document's first token."""

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        ids = self.tokens[start:stop]
        marked = np.stack([ids, np.zeros_like(ids)], 1)
        if self.starts:
            starts = self.starts[:]
            first, last = starts.searchsorted([start - self.shift, stop - self.shift])
            marked[starts[first:last] + self.shift - start, 1] = 1
        return marked


@dataclass(frozen=True)
class Delimited:
    """Like `Marked`, where only the ids tell. A slice's first token is left unmarked, and need not be."""

    tokens: Tokens
    eos: int | None
    bos: int | None

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, span: slice) -> np.ndarray:
        ids = self.tokens[span]
        return np.stack([ids, np.r_[False, (ids[:-1] == self.eos) | (ids[1:] == self.bos)]], 1)


class Windows:
    """Windows of `seq_len + 1` tokens that overlap by one, over runs of tokens laid end to end."""

    def __init__(self, parts: Sequence[Tokens], seq_len: int, key: str) -> None:
        self.tokens, self.seq_len = Joined(parts), seq_len
        if (tokens := len(self.tokens)) <= seq_len:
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
        return self.tokens[index * self.seq_len : (index + 1) * self.seq_len + 1]


class WindowFormat(Format):
    """A format whose corpus is `Windows`."""

    def hold_out(self, corpora: list[Corpus], fraction: float) -> list[Split]:
        return [Split(*hold_out_end(corpus.samples, fraction)) for corpus in corpora]

    @property
    def collate(self) -> Collate:
        return collate_documents if self.config.mask_documents else collate_windows


def collate_windows(windows: list[np.ndarray]) -> dict[str, torch.Tensor]:
    tokens = np.array(windows)
    return {
        "input_ids": torch.from_numpy(tokens[:, :-1].astype(np.int64)),
        "targets": torch.from_numpy(tokens[:, 1:].astype(np.int64)),
    }


def collate_documents(windows: list[np.ndarray]) -> dict[str, torch.Tensor]:
    """As for packed chats, positions that start again tell the model where a document begins."""
    batch = collate_windows([window[:, 0] for window in windows])
    is_first = torch.from_numpy(np.array([window[:, 1] for window in windows], bool))
    places = torch.arange(is_first.shape[1] - 1)
    batch["position_ids"] = places - (places * is_first[:, :-1]).cummax(1).values
    batch["targets"].masked_fill_(is_first[:, 1:], NO_LOSS)
    return batch
