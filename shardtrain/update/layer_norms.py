"""`logging.norms_every`: the norm of each layer's weights, gradient and update, added up from the shards."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shardtrain.distributed.mesh import Mesh
from shardtrain.distributed.shard import Shard
from shardtrain.metric_names import LAYER_NORMS
from shardtrain.update.statistics import squared_norms


class LayerNorms:
    """The figures travel to the host behind the step's back, and are read once a later wait has passed."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._unread: deque[tuple[int, list[str], Tensor, Any]] = deque()

    @contextmanager
    def measuring(self, step: int, shards: Sequence[Shard], correction: float) -> Iterator[None]:
        """Around the update. `correction` makes the shards' gradients those of the step's mean loss."""
        mesh = self._mesh
        if mesh.dp_replicate.index or mesh.dp_outer.index:  # the first copy of the model is enough
            yield
            return
        weights = [shard.weight for shard in shards]
        grads = squared_norms([shard.weight[:0] if shard.grad is None else shard.grad for shard in shards])
        before = [weight.clone() for weight in weights]
        yield
        torch._foreach_sub_(before, weights)
        squares = mesh.replica.sum_(
            torch.stack([squared_norms(weights), grads * correction**2, squared_norms(before)])
        )
        if not mesh.world.is_first:
            return
        copied = None
        if squares.is_cuda:
            device, host = squares.device, torch.empty(squares.shape, dtype=squares.dtype, pin_memory=True)
            squares = host.copy_(squares, non_blocking=True)
            copied = torch.cuda.current_stream(device).record_event()
        self._unread.append((step, [shard.name for shard in shards], squares, copied))

    def have_arrived(self) -> bool:
        """Whether there are figures, which can all be read without a wait."""
        return bool(self._unread) and ((copied := self._unread[-1][-1]) is None or copied.query())

    def lines(self, last_step: float) -> Iterator[dict[str, Any]]:
        """For the log, of the steps up to this one. Each is given once."""
        while self._unread and self._unread[0][0] <= last_step:
            step, names, squares, copied = self._unread.popleft()
            if copied is not None and not copied.query():
                copied.synchronize()
            sums: dict[str, float] = {}
            for kind, row in zip(LAYER_NORMS, squares.tolist(), strict=True):
                for name, square in zip(names, row, strict=True):
                    key = f"{kind}/{_layer_of(name)}"
                    sums[key] = sums.get(key, 0.0) + square
            yield {"step": step} | {key: math.sqrt(square) for key, square in sums.items()}


def _layer_of(parameter: str) -> str:
    """A weight and its bias are one layer. Any other parameter is one of its own."""
    module, _, last = parameter.rpartition(".")
    return module if module and last in ("weight", "bias") else parameter
