"""Windows over documents, and keeping the copies of held-out documents out of training."""

from collections.abc import Iterator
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

    def by_piece(self, backwards: bool = False) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Where each document starts in the corpus, and its key."""
        offsets = accumulate((len(arrays["tokens"]) for arrays in self._pieces), initial=-self._lead)
        for arrays, offset in list(zip(self._pieces, offsets, strict=False))[:: -1 if backwards else 1]:
            if len(arrays[STARTS]):
                yield (arrays[STARTS][:] + offset).clip(min=0), arrays[KEYS][:]


def without_held_out_copies(corpora: list[Corpus], splits: list[Split], config: DataConfig) -> list[Split]:
    """`splits` hold out the end of each source. A document that is there is cut out wherever else it is."""
    sources: list[Any] = [corpus.samples for corpus in corpora]
    trained = [len(split.train) * source.seq_len + 1 for source, split in zip(sources, splits, strict=True)]

    def build(writer: Writer) -> dict[str, Any]:
        ends = [_end_of(source, end) for source, end in zip(sources, trained, strict=True)]
        held_out = np.sort(np.concatenate([keys for _, keys in ends]))
        for index, (source, (last_start, _), end) in enumerate(zip(sources, ends, trained, strict=True)):
            writer.append(str(index), np.array([0]))
            follows_copy = False
            for starts, keys in source.by_piece():
                if starts[0] > last_start:
                    break
                starts, keys = starts[starts <= last_start], keys[starts <= last_start]
                found = held_out.searchsorted(keys, "right") - held_out.searchsorted(keys)
                is_copy = found > (starts == last_start)  # the last one finds itself
                # What is kept ends at a copy's start, and begins again at the next document's.
                writer.append(str(index), starts.repeat(is_copy + np.r_[int(follows_copy), is_copy[:-1]]))
                follows_copy = bool(is_copy[-1])
            writer.append(str(index), np.array([end] * (1 + follows_copy)))
        return {}

    entry = cached(
        config, "held_out", [[c.digest for c in corpora], [s.layout for s in sources], trained], build
    )
    return [
        _keeping(entry.arrays[str(index)][:].reshape(-1, 2), source, split)
        for index, (source, split) in enumerate(zip(sources, splits, strict=True))
    ]


def _end_of(source: Documents, end: int) -> tuple[int, np.ndarray]:
    """The start of the document in which training ends, which is on both sides, and the keys from it on."""
    keys = []
    for starts, own in source.by_piece(backwards=True):
        keys.append(own[max(0, last := int(starts.searchsorted(end)) - 1) :])
        if last >= 0:
            break
    return int(starts[last]), np.concatenate(keys)


def _keeping(spans: np.ndarray, source: Documents, split: Split) -> Split:
    if len(spans) == 1:
        return split
    kept = [Stretch(source.tokens, *span) for span in spans[spans[:, 0] < spans[:, 1]].tolist()]
    if sum(map(len, kept)) <= source.seq_len:
        raise none_left()
    log.info(f"{source.key}: leaves out {len(spans) - 1:,} copies of held-out documents.")
    return split._replace(train=Windows(kept, source.seq_len, source.key))
