"""The `pairs` format for `contrastive`: anchors, and the texts that they are to find or to pass over."""

from functools import partial
from typing import Any

import numpy as np
import torch

from shardtrain.data.formats.pairs import PairFormat
from shardtrain.data.formats.tables import model_inputs, padded
from shardtrain.data.order.holdout import key_of
from shardtrain.data.samples import Collate


class RetrievalFormat(PairFormat):
    @property
    def collate(self) -> Collate:
        return partial(collate_retrieval, pad_id=self.tokenizer.pad_id)

    def shown(self, batch: Any) -> list[tuple[str, bool]]:
        texts = [
            self.tokenizer.decode(ids[mask.bool()].tolist())
            for side in (batch["anchors"], batch["candidates"])
            for ids, mask in zip(side["input_ids"], side["attention_mask"], strict=True)
        ]
        names = ["anchor", "positive", *["negative"] * (len(texts) - 2)]
        return [("\n".join(f"{name}: {text}" for name, text in zip(names, texts, strict=True)), False)]


def collate_retrieval(pairs: list[list[np.ndarray]], pad_id: int) -> dict[str, Any]:
    """`places` and `keys` have a row for each pair, and a column for its positive and for each negative.

    A place is the text's row in `candidates`. Equal texts have equal keys, and a key of 0 is padding.
    """
    candidates = [text for pair in pairs for text in pair[1:]]
    ends = np.cumsum([len(pair) - 1 for pair in pairs])[:-1]
    keys = np.array([key_of(text) | 1 for text in candidates])
    return {
        "anchors": model_inputs([pair[0] for pair in pairs], pad_id),
        "anchor_keys": torch.tensor([key_of(pair[0]) for pair in pairs]),
        "candidates": model_inputs(candidates, pad_id),
        "places": padded(np.split(np.arange(len(candidates)), ends), 0),
        "keys": padded(np.split(keys, ends), 0),
    }
