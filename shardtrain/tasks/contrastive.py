"""Embeddings with which each anchor finds its positive among all the positives and negatives of a batch."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.utils.checkpoint import checkpoint

from shardtrain.config.plan import Plan
from shardtrain.config.schema.recipe import Recipe
from shardtrain.data.formats.pairs import RetrievalFormat
from shardtrain.data.sources import Data
from shardtrain.errors import UserError
from shardtrain.hf.sentence import pooled, sentence_modules
from shardtrain.hf.traits import without_cache
from shardtrain.tasks.base import Loss, Rows, Task
from shardtrain.tasks.reference_model import Frozen
from shardtrain.tasks.rows import described
from shardtrain.tasks.whole_batch import WholeBatchTask

SCORES_IN_A_CHUNK = 2**24
_MANY_SCORES = 2**18
LARGEST_POOL = 2**14  # held-out pairs that are searched together


class _Pool(NamedTuple):
    """The texts that the anchors search."""

    candidates_MD: Tensor
    is_present_M: Tensor
    texts_M: Tensor  # a number below M, which copies share
    anchor_keys_N: Tensor
    positive_texts_N: Tensor


class Contrastive(WholeBatchTask):
    """Takes the batches of `RetrievalFormat`. N counts pairs, K the texts of a pair that can be found
    (its positive, then its negatives), and M those of all pairs."""

    readers: ClassVar = {"pairs": RetrievalFormat}
    has_ragged_rows = True  # a key of 0 marks a text that is not there

    def __init__(self, model: nn.Module, pooling: Sequence[str], scale: float) -> None:
        super().__init__(model)
        self._pooling, self._scale = pooling, scale
        self._arguments = without_cache(model)

    @classmethod
    def of(cls, recipe: Recipe, model: nn.Module, frozen: Frozen | None) -> Task:
        return cls(model, sentence_modules(recipe.model, model).modes, recipe.task.scale)

    def prepare(self, plan: Plan, data: Data) -> None:
        """An anchor with one text to choose from has a loss of 0, and learns nothing."""
        super().prepare(plan, data)
        replicas = plan.dims.dp_outer
        has_its_own = any("negatives" in counts for key, counts in data.counts.items() if key != "data.eval")
        if plan.train_batch_size <= replicas and not has_its_own:
            raise UserError(
                f"batch.train_batch_size: {'a replica' if replicas > 1 else 'a step'} has one pair, and the "
                "data has no negatives, so there is nothing to tell its positive from. Use a larger batch."
            )

    def samples_of_rows(self, batch: Mapping[str, Any], samples: int) -> list[list[int]]:
        return [list(range(samples)), batch["keys"].nonzero()[:, 0].tolist()]

    def encode(self, batch: Mapping[str, Any], samples: int) -> Rows:
        keys_NK = batch["keys"]
        candidates_NKD = self._embed(batch["candidates"])[batch["places"]] * (keys_NK != 0)[..., None]
        return self._embed(batch["anchors"]), candidates_NKD, keys_NK, batch["anchor_keys"]

    def batch_loss(self, *rows: Tensor) -> Loss:
        anchors_ND, candidates_NKD, keys_NK, anchor_keys_N = rows
        pairs, texts = keys_NK.shape
        candidates_MD, keys_M = candidates_NKD.flatten(0, 1), keys_NK.flatten()
        positives_N = torch.arange(pairs, device=keys_M.device) * texts
        # Leaving the padding out waits for the device, which pays only where there may be much of it.
        if texts > 2 and pairs * len(keys_M) > _MANY_SCORES and not is_fake(keys_M):
            present = keys_M.nonzero()[:, 0]
            candidates_MD, keys_M = candidates_MD[present], keys_M[present]
            positives_N = torch.searchsorted(present, positives_N)
        texts_M = torch.searchsorted(keys_M.sort().values, keys_M)
        pool = _Pool(candidates_MD, keys_M != 0, texts_M, anchor_keys_N, texts_M[positives_N])
        columns, size = (anchors_ND, anchor_keys_N, positives_N), max(1, SCORES_IN_A_CHUNK // len(keys_M))
        if size >= pairs:
            total, found = self._search(*columns, pool)
        else:  # recomputed, so that the N × M scores never exist at once
            chunks = zip(*(column.split(size) for column in columns), strict=True)
            sums = [checkpoint(self._search, *chunk, pool, use_reentrant=False) for chunk in chunks]
            total, found = (torch.stack(column).sum() for column in zip(*sums, strict=True))
        return Loss(total, pairs, {"accuracy": (found, pairs)})

    @torch.no_grad()
    def score(self, *rows: Tensor) -> Mapping[str, float]:
        """The accuracy is among the held-out texts, so that it does not depend on the batch's size."""
        pools = zip(*(tensor.split(LARGEST_POOL) for tensor in rows), strict=True)
        found = sum(float(self.batch_loss(*pool).metrics["accuracy"][0]) for pool in pools)
        return {**super().score(*rows), "accuracy": found / len(rows[0])}

    def _search(
        self, anchors_CD: Tensor, keys_C: Tensor, wanted_C: Tensor, pool: _Pool
    ) -> tuple[Tensor, Tensor]:
        """The summed loss, and how many anchors are nearest to a text that is right for them.

        The positive of any pair with the same anchor is right, and so is a copy of it. None of those is a
        negative.
        """
        scores_CM = (self._scale * anchors_CD) @ pool.candidates_MD.T
        scores_CM = scores_CM.masked_fill(~pool.is_present_M, -torch.inf)
        is_same_CN = (keys_C[:, None] == pool.anchor_keys_N).float()
        by_text_CM = is_same_CN.new_zeros(scores_CM.shape).index_add_(1, pool.positive_texts_N, is_same_CN)
        is_right_CM = (by_text_CM > 0)[:, pool.texts_M]
        found = is_right_CM.gather(1, scores_CM.argmax(1, keepdim=True)).sum()
        scores_CM = scores_CM.masked_fill(is_right_CM.scatter(1, wanted_C[:, None], False), -torch.inf)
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
