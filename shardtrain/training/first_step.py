"""What a run's first step shows of its model: random draws, BatchNorm, and buffers that a pass writes to."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardtrain.checkpoint.format import StoredBatchCut
from shardtrain.config.batch import BatchSizes
from shardtrain.config.problems import listed
from shardtrain.distributed.world import Group
from shardtrain.models.batch_norm import batch_norms
from shardtrain.models.buffers import saved_buffers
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
        return dict(
            StoredBatchCut(micro_batch_size=self.sizes.micro, matters=self.matters, per_sample=per_sample)
        )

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


def generator_states(device: torch.device) -> bytes:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return pickle.dumps((random.getstate(), np.random.get_state(), [state.numpy() for state in states]))


def uses_batch_statistics(model: nn.Module) -> bool:
    return any(isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training for m in model.modules())


@contextmanager
def written_buffers(model: nn.Module) -> Iterator[set[str]]:
    """A set that, after the block, names the buffers that changed in it."""
    before = {name: buffer.detach().clone() for name, buffer in _unaccounted_buffers(model).items()}
    written: set[str] = set()
    yield written
    written |= {
        name for name, now in _unaccounted_buffers(model).items() if not _equal(now, before.get(name))
    }


def _unaccounted_buffers(model: nn.Module) -> dict[str, Tensor]:
    """BatchNorm's are combined exactly. One that is not saved is a cache, such as rotary frequencies."""
    combined = {buffer for layer in batch_norms(model).values() for buffer in layer.buffers(recurse=False)}
    return {name: buffer for name, buffer in saved_buffers(model).items() if buffer not in combined}


def _equal(buffer: Tensor, other: Tensor | None) -> bool:
    return other is not None and buffer.shape == other.shape and buffer.allclose(other, 0, 0, equal_nan=True)
