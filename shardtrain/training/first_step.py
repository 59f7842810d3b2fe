"""What a run's first step shows of its model: random draws, BatchNorm, and buffers that a pass writes to."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shardtrain.checkpoint.format import StoredBatchCut
from shardtrain.config.batch import BatchSizes
from shardtrain.config.problems import listed
from shardtrain.distributed.world import Group
from shardtrain.models.buffers import uses_batch_statistics, written_buffers
from shardtrain.seeds import generator_states
from shardtrain.terminal import log

_NAMED_BUFFERS = 3


@dataclass
class BatchCut:
    """Whether the result depends on the micro-batch, which a resume must then keep."""

    sizes: BatchSizes
    draws: bool = False  # for each micro-batch
    written: set[str] = field(default_factory=set)  # buffers
    matters: bool = False  # as found by this run or by the one that it resumes
    is_known: bool = False

    def state_dict(self) -> dict[str, Any]:
        per_sample = self.sizes.given.dropout_per == "sample"
        cut = StoredBatchCut(micro_batch_size=self.sizes.micro, matters=self.matters, per_sample=per_sample)
        if self.sizes.given.group_by_length:
            cut["by_length"] = True
        return dict(cut)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.matters = state["matters"] and self.sizes.given.dropout_per != "sample"

    @contextmanager
    def watching(self, model: nn.Module, device: torch.device) -> Iterator[None]:
        """Around a forward and backward pass, after the generators are seeded."""
        generators = generator_states(device)
        with written_buffers(model) as written:
            yield
        self.written |= written
        self.draws |= generator_states(device) != generators and self.sizes.given.dropout_per != "sample"
        self.matters |= uses_batch_statistics(model)

    def conclude(self, ranks: Group) -> set[str]:
        """After the first step's passes, on every rank. Returns the buffers that the first alone writes."""
        self.is_known = True
        draws, matters, of_ranks = zip(*ranks.gather((self.draws, self.matters, self.written)), strict=True)
        written, sizes = set().union(*of_ranks), self.sizes
        self.matters = any(draws) or any(matters) or bool(written)
        if any(draws) and sizes.sharing > 1:
            log.warning(
                "model: it draws random numbers, as dropout does, so the result depends on how tensors and "
                "sequences are split."
            )
        if max(sizes.by_key.values()) <= sizes.micro:
            return written
        if written and sizes.ranks > 1:
            more = [f"{len(written) - _NAMED_BUFFERS} more"] if len(written) > _NAMED_BUFFERS else []
            names = listed(sorted(written)[:_NAMED_BUFFERS] + more, "and")
            log.warning(
                f"model: the forward pass writes to {names}. Each rank has its own buffers, so the result "
                "can depend on the number of ranks."
            )
        return set()
