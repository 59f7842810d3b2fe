"""Windows over documents, and keeping the copies of held-out documents out of training."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from shardtrain.config.schema.data import DataConfig
from shardtrain.data.formats.base import Split
from shardtrain.data.formats.windows import Joined, Marked, Stretch, Windows
from shardtrain.data.order.holdout import none_left
from shardtrain.data.preparing.cache import ABOUT, CacheEntry, Writer, cached
from shardtrain.data.samples import Corpus
from shardtrain.terminal import log

STARTS, KEYS = f"{ABOUT}starts", f"{ABOUT}keys"  # where each document starts, and a hash of its text


class Documents(Windows):
    """Over the pieces of a corpus. They begin every document with a separator of `lead` tokens."""

    def __init__(self, pieces: list[CacheEntry], lead: int, seq_len: int, key: str, is_marked: bool) -> None:
        self._pieces, self._lead, self.key = (
            [piece.arrays for piece in pieces if "tokens" in piece.arrays],
            lead,
            key,
        )
        plain = Joined(arrays["tokens"] for arrays in self._pieces)
        self.ids = Stretch(plain, min(lead, len(plain)), len(plain))  # nothing comes before the first
        marked = Joined(
            Marked(arrays["tokens"], arrays.get(STARTS), lead) for arrays in self._pieces * is_marked
        )
        super().__init__([replace(self.ids, tokens=marked) if is_marked else self.ids], seq_len, key)

    @property
    def layout(self) -> list[str]:
        """The same tokens may be other documents, so the digest does not say where they start."""
        return [arrays["tokens"].path.parent.name for arrays in self._pieces]

    def starts(self) -> np.ndarray:
        offsets = accumulate((len(arrays["tokens"]) for arrays in self._pieces), initial=-self._lead)
        starts = [arrays[STARTS][:] + offset for arrays, offset in zip(self._pieces, offsets, strict=False)]
        return np.concatenate(starts).clip(min=0)

    def keys(self) -> np.ndarray:
        return np.concatenate([arrays[KEYS][:] for arrays in self._pieces if KEYS in arrays])


def without_held_out_copies(corpora: list[Corpus], splits: list[Split], config: DataConfig) -> list[Split]:
    """`splits` hold out the end of each source. A document that is there is cut out wherever else it is."""
    sources: list[Any] = [corpus.samples for corpus in corpora]
    trained = [len(split.train) * source.seq_len + 1 for source, split in zip(sources, splits, strict=True)]

    def build(writer: Writer) -> dict[str, Any]:
        # The document in which training ends is on both sides.
        lasts = [int(s.starts().searchsorted(end)) - 1 for s, end in zip(sources, trained, strict=True)]
        held_out = np.concatenate([s.keys()[last:].copy() for s, last in zip(sources, lasts, strict=True)])
        for index, (source, last, end) in enumerate(zip(sources, lasts, trained, strict=True)):
            keys, edges = source.keys()[: last + 1], np.append(source.starts()[: last + 1], end)
            is_copy = np.isin(keys, held_out)
            is_copy[last] = np.count_nonzero(held_out == keys[last]) > 1
            copies = np.flatnonzero(is_copy)
            writer.append(str(index), np.r_[0, np.stack([edges[copies], edges[copies + 1]], 1).ravel(), end])
        return {}

    entry = cached(
        config, "held_out", [[c.digest for c in corpora], [s.layout for s in sources], trained], build
    )
    return [
        _keeping(entry.arrays[str(index)][:].reshape(-1, 2), source, split)
        for index, (source, split) in enumerate(zip(sources, splits, strict=True))
    ]


def _keeping(spans: np.ndarray, source: Documents, split: Split) -> Split:
    if len(spans) == 1:
        return split
    kept = [Stretch(source.tokens, *span) for span in spans[spans[:, 0] < spans[:, 1]].tolist()]
    if sum(map(len, kept)) <= source.seq_len:
        raise none_left()
    log.info(f"{source.key}: leaves out {len(spans) - 1:,} copies of held-out documents.")
    return split._replace(train=Windows(kept, source.seq_len, source.key))
