"""A plan takes it that the ranks along `tp` come to one gradient for a parameter that it does not name.

That fails between a column-wise layer and its row-wise one, and some of transformers' plans miss a case.
"""

import torch
from torch import Tensor

from shardtrain.distributed.shard import Shard
from shardtrain.distributed.world import Group
from shardtrain.parallel.plan import PARTIAL, PLAN_KEY

ELEMENTS = 1024  # of each shard
TOLERANCE = 0.05  # a GPU's kernels need not round alike twice


class SameGradients:
    """Looks at steps 1, 2, 4, 8 and so on. What it finds stays on the device until it is asked for."""

    def __init__(self, held: list[Shard], tp: Group) -> None:
        self._held, self._tp, self._steps = [shard for shard in held if len(shard.weight)], tp, 0
        self._differs: Tensor | None = None

    def compare(self) -> None:
        self._steps += 1
        if not self._held or self._steps.bit_count() > 1:
            return
        own = self._held[0].weight.new_zeros(len(self._held), ELEMENTS)
        for row, shard in zip(own, self._held, strict=True):
            if shard.grad is not None:
                row[: len(shard.grad)] = shard.grad[:ELEMENTS]
        mean = self._tp.sum_(own.clone()) / self._tp.size
        sizes = torch.linalg.vector_norm(mean, dim=1)
        noise = TOLERANCE**2 * sizes.max()  # some gradients are nothing but rounding
        self._differs = torch.linalg.vector_norm(own - mean, dim=1) > TOLERANCE * sizes + noise

    def failed_checks(self) -> Tensor | int:
        return 0 if self._differs is None else self._differs.any().double()

    def finding(self) -> str | None:
        differs = [] if self._differs is None else self._differs.tolist()
        if not any(differs):
            return None
        return (
            "backend.tensor_parallel: the ranks come to different gradients for "
            f"{self._held[differs.index(True)].name}, which the model's plan leaves whole. Use fsdp alone, "
            f"or a model.factory with a {PLAN_KEY} that has {PARTIAL} for it."
        )

    def clear(self) -> None:
        self._differs = None
