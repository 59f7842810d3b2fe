"""A check before training: does a user's pass talk to the other ranks, as code written for DDP may?

A rank without samples runs a pass on filler, which such code would count among the batch's samples.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from shardtrain.config.schema.recipe import Recipe
from shardtrain.data.feed import MicroBatch
from shardtrain.preflight.fork import in_a_fork
from shardtrain.preflight.stand_in import stand_in
from shardtrain.tasks import choose_task
from shardtrain.weights.blueprint import Blueprint

_CPU = torch.device("cpu")


def communicates(recipe: Recipe, blueprint: Blueprint, micro: MicroBatch) -> bool:
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return False
    if any(isinstance(module, nn.SyncBatchNorm) and module.training for module in blueprint.module.modules()):
        return True  # it does not run on a CPU
    return bool(in_a_fork(_reaches_a_collective, recipe, blueprint, micro, dist.group.WORLD))


@contextmanager
def without_peers() -> Iterator[None]:
    """As in a fork. For a trial on the first rank, while the others wait in a collective of their own."""
    everyone, dist.group.WORLD = dist.group.WORLD, None
    try:
        yield
    finally:
        dist.group.WORLD = everyone


def _reaches_a_collective(
    recipe: Recipe, blueprint: Blueprint, micro: MicroBatch, everyone: dist.ProcessGroup
) -> bool:
    filled = stand_in(blueprint, _CPU, recipe.seed, in_place=True)
    task = choose_task(recipe, filled.module, filled.frozen)
    dist.group.WORLD = everyone  # such code asks for the world's size first
    with (barrier := _NoCollectives()), suppress(Exception):
        task.loss(micro.data, micro.samples)
    return barrier.was_reached


class _NoCollectives(TorchDispatchMode):
    supports_higher_order_operators = True
    was_reached = False

    def __torch_dispatch__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in function.namespace:
            self.was_reached = True
            raise ConnectionError("a fork may not use its parent's connections")
        return function(*args, **kwargs or {})
