"""A check before training: does a user's pass talk to the other ranks, as code written for DDP may?

A rank without samples runs a pass on filler, which such code would count among the batch's samples.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from shardtrain.config.schema.recipe import Recipe
from shardtrain.data.feed import MicroBatch
from shardtrain.hf.traits import is_unaltered
from shardtrain.preflight.fork import in_a_fork
from shardtrain.preflight.harness import is_large
from shardtrain.preflight.stand_in import stand_in
from shardtrain.tasks import choose_task
from shardtrain.weights.blueprint import Blueprint

_CPU = torch.device("cpu")


def communicates(recipe: Recipe, blueprint: Blueprint, micro: MicroBatch, device: torch.device) -> bool:
    """It runs in a fork, unless it cannot finish there."""
    model = blueprint.module
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return False
    if any(isinstance(module, nn.SyncBatchNorm) and module.training for module in model.modules()):
        return True  # it does not run on a CPU
    if is_unaltered(model) and not recipe.model.has_own_loss:
        return False
    attempt = partial(_reaches_a_collective, recipe, blueprint, micro, dist.group.WORLD)
    found = None if is_large(model) else in_a_fork(attempt, _CPU, True)
    if found is None and (is_large(model) or device != _CPU):
        with suppress(Exception):  # real passes will say what is wrong
            return attempt(device, False)
    return bool(found)


@contextmanager
def without_peers() -> Iterator[None]:
    """As in a fork. For a trial on the first rank, while the others wait in a collective of their own."""
    everyone, dist.group.WORLD = dist.group.WORLD, None
    try:
        yield
    finally:
        dist.group.WORLD = everyone


def _reaches_a_collective(
    recipe: Recipe,
    blueprint: Blueprint,
    micro: MicroBatch,
    everyone: Any,
    device: torch.device,
    in_place: bool,
) -> bool:
    filled = stand_in(blueprint, device, recipe.seed, in_place)
    task = choose_task(recipe, filled.module, filled.frozen)
    dist.group.WORLD = everyone  # which a fork has not. Such code asks for the world's size first
    with torch.set_grad_enabled(not is_large(task.model)), (watch := _NoCollectives()), suppress(_Refused):
        task.loss(task.to_device(copy.deepcopy(micro.data), device), micro.samples)
    return watch.was_reached


class _Refused(Exception):
    """No other rank would join in."""


class _NoCollectives(TorchDispatchMode):
    supports_higher_order_operators = True
    was_reached = False

    def __torch_dispatch__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in function.namespace:
            self.was_reached = True
            raise _Refused
        return function(*args, **kwargs or {})
