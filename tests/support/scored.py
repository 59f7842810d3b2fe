"""User code that reports metrics of its own."""

import torch
from torch.utils.data import IterableDataset

from tests.support.tasks import Ragged, token_loss

HELD_OUT = 11


class Streamed(IterableDataset):
    def __iter__(self):
        samples = Ragged(HELD_OUT, seed=2)
        return (samples[index] for index in range(HELD_OUT))


def data(split, streamed=False):
    if split == "train":
        return Ragged(29, seed=1)
    return Streamed() if streamed else Ragged(HELD_OUT, seed=2)


def loss(model, batch):
    """Each sample names a metric of its own, so no two ranks or passes have the same names."""
    indices = batch["index"]
    own = {f"sample {index}": (10.0 * index, 1) for index in indices.tolist()}
    targets = (batch["targets"] >= 0).sum()
    return {
        "index": indices.float().mean(),
        "loss": token_loss(model, batch),
        "twos": (2 * targets, targets),
    } | own


def predict(model, batch):
    return batch.pop("index"), model(batch["ids"])[:, 0]


def score(indices, logits):
    in_order = indices.tolist() == list(range(HELD_OUT))
    return {"in_order": in_order, "median@0": logits.median(), "eval_rows": len(logits)}


def ragged_predict(model, batch):
    return torch.zeros(len(batch["index"]), 1 + int(batch["index"][0]))


def failing_score(indices, logits):
    raise ValueError("one class only")


def effect_of_a_mask(model, batch):
    ids = batch["input_ids"]
    mask = (torch.arange(ids.shape[1], device=ids.device) > 3).expand_as(ids)
    return (model(ids, attention_mask=mask).logits - model(ids).logits)[:, -1].abs().amax(1)


def least(effects):
    return {"least": effects.min()}
