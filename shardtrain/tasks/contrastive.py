"""Embeddings with which each anchor finds its positive among all the positives and negatives of a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardtrain.errors import UserError
from shardtrain.models.pooling import pooled
from shardtrain.tasks.base import Loss, Rows
from shardtrain.tasks.known_models import without_cache
from shardtrain.tasks.rows import described
from shardtrain.tasks.whole_batch import WholeBatchTask

SCORES_IN_A_CHUNK = 2**24
LARGEST_POOL = 2**14  # held-out pairs that are searched together


class Contrastive(WholeBatchTask):
    """Takes the batches of data/formats/retrieval.py. N counts pairs, K the texts of a pair that can be found
    (its positive, then its negatives), and M those of all pairs."""

    has_ragged_rows = True  # a key of 0 marks a text that is not there

    def __init__(self, model: nn.Module, pooling: Sequence[str], scale: float) -> None:
        super().__init__(model)
        self._pooling, self._scale = pooling, scale
        self._arguments = without_cache(model)

    def samples_of_rows(self, batch: Mapping[str, Any], samples: int) -> list[list[int]]:
        return [list(range(samples)), batch["keys"].nonzero()[:, 0].tolist()]

    def encode(self, batch: Mapping[str, Any], samples: int) -> Rows:
        keys_NK = batch["keys"]
        candidates_NKD = self._embed(batch["candidates"])[batch["places"]] * (keys_NK != 0)[..., None]
        return self._embed(batch["anchors"]), candidates_NKD, keys_NK

    def batch_loss(self, *rows: Tensor) -> Loss:
        anchors_ND, candidates_NKD, keys_NK = rows
        pairs, texts = keys_NK.shape
        wanted_N = torch.arange(pairs, device=keys_NK.device) * texts
        size, everything = max(1, SCORES_IN_A_CHUNK // keys_NK.numel()), (candidates_NKD, keys_NK)
        if size >= pairs:
            total, found = self._search(anchors_ND, wanted_N, *everything)
        else:  # recomputed, so that the N × M scores never exist at once
            chunks = zip(anchors_ND.split(size), wanted_N.split(size), strict=True)
            sums = [checkpoint(self._search, *chunk, *everything, use_reentrant=False) for chunk in chunks]
            total, found = (torch.stack(column).sum() for column in zip(*sums, strict=True))
        return Loss(total, pairs, {"accuracy": (found, pairs)})

    @torch.no_grad()
    def score(self, *rows: Tensor) -> Mapping[str, float]:
        """The accuracy is among the held-out texts, so that it does not depend on the batch's size."""
        pools = zip(*(tensor.split(LARGEST_POOL) for tensor in rows), strict=True)
        found = sum(float(self.batch_loss(*pool).metrics["accuracy"][0]) for pool in pools)
        return {**super().score(*rows), "accuracy": found / len(rows[0])}

    def _search(
        self, anchors_CD: Tensor, wanted_C: Tensor, candidates_NKD: Tensor, keys_NK: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The summed loss, and how many anchors are nearest to their positive or to a copy of its text."""
        keys_M = keys_NK.flatten()
        scores_CM = (self._scale * anchors_CD) @ candidates_NKD.flatten(0, 1).T
        scores_CM = scores_CM.masked_fill(keys_M == 0, -torch.inf)
        found = (keys_M[scores_CM.argmax(1)] == keys_M[wanted_C]).sum()
        return F.cross_entropy(scores_CM, wanted_C, reduction="sum"), found

    def _embed(self, texts: Mapping[str, Tensor]) -> Tensor:
        output = self.model(**texts, **self._arguments)
        states = output.get("last_hidden_state") if isinstance(output, Mapping) else output
        if not isinstance(states, Tensor) or states.ndim not in (2, 3):
            raise UserError(
                "model: contrastive needs a model that returns last_hidden_state, or a tensor with a vector "
                f"for each token or each text, not {described(output)}. Use a model without a head."
            )
        states = states.float()
        return F.normalize(
            pooled(states, texts["attention_mask"], self._pooling) if states.ndim == 3 else states
        )
