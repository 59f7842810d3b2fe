"""A `torch.distributed` world of one rank, for an optimizer that communicates by itself.

Its gradients are averaged already, and other ranks step other tensors, so it must not talk to them.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

_VARIABLES = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


@dataclass
class _Solo:
    group: dist.ProcessGroup
    # torch names a group by counting. Ranks must agree on the job's count, so the optimizer has its own.
    group_count: int = 10**6


_SOLOS = WeakKeyDictionary[dist.ProcessGroup, _Solo]()


@contextmanager
def alone() -> Iterator[None]:
    """Inside, the default process group holds only this rank, as rank 0. No other rank takes part."""
    if not dist.is_initialized():  # an estimate, which wants only the sizes of the state
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            dist.destroy_process_group()
        return
    everyone = dist.group.WORLD
    assert everyone is not None
    if everyone.size() == 1:
        yield
        return
    if everyone not in _SOLOS:
        _SOLOS[everyone] = _Solo(_group_of_one(everyone))
    solo, count = _SOLOS[everyone], _world.group_count
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    dist.group.WORLD, _world.group_count = solo.group, solo.group_count
    os.environ.update({name: _VARIABLES[name] for name in variables})
    try:
        yield
    finally:
        solo.group_count = _world.group_count
        dist.group.WORLD, _world.group_count = everyone, count
        os.environ.update(variables)


def _group_of_one(everyone: dist.ProcessGroup) -> dist.ProcessGroup:
    device, everyone.bound_device_id = everyone.bound_device_id, None  # or NCCL would split all ranks' group
    group = dist.new_group([everyone.rank()], use_local_synchronization=True)
    everyone.bound_device_id = device
    _world.pg_group_ranks[group] = {0: 0}
    return group
