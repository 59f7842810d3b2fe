"""What the checks before training share: their result, how the ranks agree on it, and what follows."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

from shardtrain.distributed.world import Group
from shardtrain.errors import UserError
from shardtrain.models.buffers import buffers_restored
from shardtrain.models.modes import evaluating
from shardtrain.terminal import log

LARGE = 500_000_000  # parameters. A check does not hold the gradients of a copy of such a model


@dataclass(frozen=True)
class Finding:
    problem: str | None = None
    is_certain: bool = True  # otherwise the check could not be made, and `problem` says so


AnyFinding = TypeVar("AnyFinding", bound=Finding)


def agreed(finding: AnyFinding, ranks: Group) -> AnyFinding:
    """The gravest that any rank has; of equals, the first rank's. All of them must ask together."""
    return min(ranks.gather(finding), key=lambda each: (each.problem is None, not each.is_certain))


def enforce(finding: Finding) -> None:
    """Refuses the run for a problem, and warns of a check that could not be made."""
    if finding.problem and finding.is_certain:
        raise UserError(finding.problem)
    if finding.problem:
        log.warning(finding.problem)


def is_large(model: nn.Module) -> bool:
    return sum(map(torch.numel, model.parameters())) > LARGE


@contextmanager
def probing(model: nn.Module, is_compiled: bool) -> Iterator[None]:
    """Around passes of the real model, which then draw no dropout, compile nothing and leave no trace."""
    eagerly = torch.compiler.set_stance("force_eager") if is_compiled else nullcontext()
    with eagerly, evaluating(model), buffers_restored(model):
        yield
