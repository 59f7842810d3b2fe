"""Sharded engines pair up the ranks' collectives by order alone, and never check that it is one order."""

from itertools import zip_longest
from zlib import crc32

import torch
import torch.distributed as dist

from shardtrain.distributed.world import Group
from shardtrain.errors import UserError


def require_lockstep(events: list[str], group: Group, advice: str) -> None:
    """Refuse, by name, if the group's ranks did not all note the same events."""
    if group.size == 1:
        return
    checksum = crc32("\n".join(events).encode())
    extremes = torch.tensor([checksum, -checksum])  # on the host, so that no GPU is waited for
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group.handle)
    if extremes.sum() == 0:
        return
    first, *others = group.gather(events)
    for rank, theirs in zip(group.ranks[1:], others, strict=True):
        for one, other in zip_longest(first, theirs, fillvalue="does nothing"):
            if one != other:
                raise UserError(
                    f"backend: the ranks take different paths through the model: rank {group.ranks[0]} "
                    f"{one} where rank {rank} {other}. {advice}"
                )
