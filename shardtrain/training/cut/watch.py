"""Whether the result depends on how a batch is cut into micro-batches, and so maybe on the ranks.

The first step is only watched, which leaves no trace in the run. experiment.py adds one experiment.
"""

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
from shardtrain.terminal import log
from shardtrain.training.cut.batch_norm import batch_norms
from shardtrain.training.cut.buffers import saved_buffers

DRAWS = "it draws random numbers, as dropout does"
_NAMED_BUFFERS = 3


@dataclass
class BatchCut:
    sizes: BatchSizes
    causes: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)  # buffers
    matters: bool = False  # as found by this run or by the one that it resumes
    is_known: bool = False

    def state_dict(self) -> dict[str, Any]:
        return dict(StoredBatchCut(micro_batch_size=self.sizes.micro, matters=self.matters))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.matters = state["matters"]

    def note_experiment(self, causes: set[str] | None) -> None:
        if causes is not None:
            self.causes |= causes
        else:
            log.warning(
                f"batch.micro_batch_size: it was {_origin(self.sizes)}, and whether the result "
                "depends on it could not be tried out. Set it, to be sure of the same model."
            )

    @contextmanager
    def watching(self, model: nn.Module, device: torch.device) -> Iterator[None]:
        """Around a forward and backward pass, after the generators are seeded."""
        generators, buffers = generator_states(device), _unaccounted_buffers(model)
        before = {name: buffer.detach().clone() for name, buffer in buffers.items()}
        yield
        if generator_states(device) != generators:
            self.causes.add(DRAWS)
        if any(isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training for m in model.modules()):
            self.causes.add("BatchNorm normalises each micro-batch by itself")
        after = _unaccounted_buffers(model)
        self.written |= {name for name, buffer in after.items() if not _equal(buffer, before.get(name))}

    def conclude(self, ranks: Group) -> None:
        """After the first step's passes. Every rank must."""
        self.is_known = True
        of_ranks = ranks.gather((self.causes, self.written))
        causes, written = (sorted(set().union(*found)) for found in zip(*of_ranks, strict=True))
        if written:
            more = [f"{len(written) - _NAMED_BUFFERS} more"] if len(written) > _NAMED_BUFFERS else []
            causes.append("it writes to buffers")
            log.warning(
                f"model: the forward pass writes to {listed(written[:_NAMED_BUFFERS] + more, 'and')}. "
                "Each rank has its own buffers, and recomputation writes again, so the result can depend "
                "on both."
            )
        if DRAWS in causes and self.sizes.sharing > 1:
            log.warning(f"model: {DRAWS}, so the result depends on how tensors and sequences are split.")
        self.matters |= bool(causes)
        if causes and follows_from_ranks(self.sizes):
            log.warning(
                f"batch.micro_batch_size: {self.sizes.micro} was {_origin(self.sizes)}, and the "
                f"result depends on it: {'; '.join(causes)}. "
                f"Set batch.micro_batch_size: {self.sizes.micro} to train the same model on other ranks."
            )


def follows_from_ranks(sizes: BatchSizes) -> bool:
    return sizes.given.stated_micro_batch is None


def _origin(sizes: BatchSizes) -> str:
    return "chosen to fit the memory" if sizes.given.micro_batch_size else "derived from the number of ranks"


def generator_states(device: torch.device) -> bytes:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return pickle.dumps((random.getstate(), np.random.get_state(), [state.numpy() for state in states]))


def _unaccounted_buffers(model: nn.Module) -> dict[str, Tensor]:
    """BatchNorm's are combined exactly. One that is not saved is a cache, such as rotary frequencies."""
    combined = {buffer for layer in batch_norms(model).values() for buffer in layer.buffers(recurse=False)}
    return {name: buffer for name, buffer in saved_buffers(model).items() if buffer not in combined}


def _equal(buffer: Tensor, other: Tensor | None) -> bool:
    return other is not None and buffer.shape == other.shape and buffer.allclose(other, 0, 0, equal_nan=True)
