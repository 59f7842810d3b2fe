"""Buffers that ranks update on their own, such as BatchNorm's running statistics."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shardtrain.checkpoint.format import BUFFER, OWN_BUFFER
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.checkpoint.snapshot import Snapshot
from shardtrain.distributed.world import World


@dataclass(frozen=True)
class Buffers:
    """Their mean serves an export and another rank count. With the same ranks, each gets its own back."""

    model: nn.Module
    world: World

    def save(self, snapshot: Snapshot) -> None:
        agreed, mine = average_buffers(self.model, self.world), saved_buffers(self.model)
        if self.world.is_first:
            snapshot.add_tensors(BUFFER, agreed)
        differing = {name: value for name, value in mine.items() if not torch.equal(value, agreed[name])}
        snapshot.add_tensors(OWN_BUFFER, differing)

    def load(self, checkpoint: Checkpoint) -> None:
        values = checkpoint.read_tensors(BUFFER)
        if checkpoint.manifest.world_size == self.world.size:
            values |= checkpoint.read_tensors(OWN_BUFFER, self.world.rank)
        load_buffers(self.model, values, self.world.device)


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that `state_dict()` would list. Calling that would make an engine gather the weights."""
    return {
        f"{prefix}.{name}".removeprefix("."): buffer
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def load_buffers(model: nn.Module, values: dict[str, Tensor], device: torch.device | None = None) -> None:
    buffers = saved_buffers(model)
    for name, value in values.items():
        if name in buffers and buffers[name].shape == value.shape:
            buffers[name].data.copy_(value)
        else:  # the model makes or resizes this one as it runs
            owner, _, attribute = name.rpartition(".")
            model.get_submodule(owner).register_buffer(attribute, value.to(device))


def average_buffers(model: nn.Module, world: World) -> dict[str, Tensor]:
    """The mean over the ranks; for counters and flags, the first rank's value."""
    averages = {}
    for name, buffer in saved_buffers(model).items():
        first = world.everyone.broadcast_(buffer.detach().clone(memory_format=torch.contiguous_format))
        if buffer.is_floating_point():  # averaging the differences leaves a constant exactly as it is
            first += (
                world.everyone.sum_(torch.where(buffer == first, 0, buffer - first).contiguous()) / world.size
            )
        averages[name] = first
    return averages


@contextmanager
def buffers_restored(model: nn.Module) -> Iterator[None]:
    before = {name: buffer.clone() for name, buffer in saved_buffers(model).items()}
    yield
    load_buffers(model, before)


@contextmanager
def agreed_buffers(model: nn.Module, world: World) -> Iterator[None]:
    """Equal on all ranks inside the block. Undone after it, so that evaluating does not change the run."""
    with buffers_restored(model):
        load_buffers(model, average_buffers(model, world))
        yield
