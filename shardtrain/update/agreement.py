"""How the ranks along `dp_outer` come to the same weights, which no backend does for them."""

from collections.abc import Sequence
from typing import Any

import torch

from shardtrain.distributed.mesh import Mesh
from shardtrain.distributed.shard import Shard
from shardtrain.update.local_optimizer import LocalOptimizer


class Agreement:
    """The usual way: there is one replica along `dp_outer`, so the backend has averaged every gradient."""

    def optimizer_arguments(self) -> dict[str, Any]:
        return {}

    def shared_shards(self, shards: list[Shard]) -> list[Shard]:
        """The weights that all replicas agree on, in the ranges of the backend's `shards`."""
        return shards

    def bytes_sent(self, optimizers: Sequence[LocalOptimizer], skipped: bool) -> int | None:
        """What this rank's replica sent to the others in the last step. Every rank must ask."""
        return None


class ThroughOptimizer(Agreement):
    """Each replica keeps its own gradient, and its optimizer talks to the others', as DeMo does."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._sent = mesh, 0

    def optimizer_arguments(self) -> dict[str, Any]:
        return {"process_group": self._mesh.dp_outer.handle}

    def bytes_sent(self, optimizers: Sequence[LocalOptimizer], skipped: bool) -> int:
        # It follows from the shapes, so the ranks add it up once.
        if not self._sent and self._mesh.dp_outer.size > 1:
            sent = sum(getattr(local.optimizer, "bytes_sent", 0) for local in optimizers)
            self._sent = int(self._mesh.dp_replicate.sum_(self._mesh.replica.sum_(torch.tensor(sent))))
        return 0 if skipped else self._sent
