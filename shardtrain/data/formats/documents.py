"""Windows over documents, and keeping the copies of held-out documents out of training."""

from typing import Any

import numpy as np

from shardtrain.config.schema.data import DataConfig
from shardtrain.data.formats.base import Split
from shardtrain.data.formats.windows import Stretch, Windows
from shardtrain.data.order.holdout import none_left
from shardtrain.data.preparing.cache import ABOUT, ArrayFile, Writer, cached
from shardtrain.data.samples import Corpus
from shardtrain.terminal import log

STARTS, KEYS = f"{ABOUT}starts", f"{ABOUT}keys"  # each document's first token, and a hash of its text


class Documents(Windows):
    def __init__(self, arrays: dict[str, ArrayFile], seq_len: int, key: str) -> None:
        super().__init__([arrays["tokens"]] if "tokens" in arrays else [], seq_len, key)
        self.arrays, self.key = arrays, key


def without_held_out_copies(corpora: list[Corpus], splits: list[Split], config: DataConfig) -> list[Split]:
    """`splits` hold out the end of each source. A document that is there is cut out wherever else it is."""
    sources: list[Any] = [corpus.samples for corpus in corpora]
    trained = [len(split.train) * source.seq_len + 1 for source, split in zip(sources, splits, strict=True)]

    def build(writer: Writer) -> dict[str, Any]:
        # The document in which training ends is on both sides.
        lasts = [
            int(s.arrays[STARTS][:].searchsorted(end)) - 1 for s, end in zip(sources, trained, strict=True)
        ]
        held_out = np.concatenate([s.arrays[KEYS][last:] for s, last in zip(sources, lasts, strict=True)])
        for index, (source, last, end) in enumerate(zip(sources, lasts, trained, strict=True)):
            keys, edges = source.arrays[KEYS][: last + 1], np.append(source.arrays[STARTS][: last + 1], end)
            is_copy = np.isin(keys, held_out)
            is_copy[last] = np.count_nonzero(held_out == keys[last]) > 1
            copies = np.flatnonzero(is_copy)
            writer.append(str(index), np.r_[0, np.stack([edges[copies], edges[copies + 1]], 1).ravel(), end])
        return {}

    entry = cached(config, "held_out", [[c.digest for c in corpora], _layouts(sources), trained], build)
    return [
        _keeping(entry.arrays[str(index)][:].reshape(-1, 2), source, split)
        for index, (source, split) in enumerate(zip(sources, splits, strict=True))
    ]


def _layouts(sources: list[Documents]) -> list[str]:
    """The same tokens may be other documents, so the digest does not say where they start."""
    return [source.arrays[STARTS].path.parent.name for source in sources]


def _keeping(spans: np.ndarray, source: Documents, split: Split) -> Split:
    if len(spans) == 1:
        return split
    kept = [Stretch(source.arrays["tokens"], *span) for span in spans[spans[:, 0] < spans[:, 1]].tolist()]
    if sum(map(len, kept)) <= source.seq_len:
        raise none_left()
    log.info(f"{source.key}: leaves out {len(spans) - 1:,} copies of held-out documents.")
    return split._replace(train=Windows(kept, source.seq_len, source.key))
