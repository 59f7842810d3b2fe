"""Sharded engines pair up the ranks' collectives by order alone, and never check that it is one order."""

from collections.abc import Collection, Sequence
from itertools import zip_longest

import torch
import torch.distributed as dist

from shardtrain.distributed.world import Group
from shardtrain.errors import UserError
from shardtrain.seeds import derive_seed


class Lockstep:
    """Compares what the ranks of a group did in a step, with no collective of its own."""

    def __init__(self, group: Group, advice: str) -> None:
        self.events: list[str] = []
        self._group, self._advice = group, advice

    def failed_checks(self) -> int:
        """Adds up to 0 over the ranks if they all noted the same events."""
        group = self._group
        # Salted, so that two groups' differences cannot cancel. 32 bits add up exactly in a float64.
        checksum = derive_seed(group.ranks[0], "\n".join(self.events)) % 2**32
        return checksum if group.index else checksum * (1 - group.size)

    def clear(self) -> None:
        self.events.clear()

    def finding(self) -> str | None:
        first, *others = self._group.gather(self.events)
        for rank, theirs in zip(self._group.ranks[1:], others, strict=True):
            for one, other in zip_longest(first, theirs, fillvalue="does nothing"):
                if one != other:
                    return _different_paths(self._group.ranks[0], one, rank, other, self._advice)
        return None


class SameParameters:
    """For engines that abort in the backward pass if only some ranks skip a parameter.

    Every rank tells the others what it skips, and only one that skips something waits to hear from them.
    """

    def __init__(self, names: Sequence[str], group: Group, advice: str) -> None:
        self._names, self._group, self._advice = names, group, advice
        self._sent: list[dist.Work] = []

    def require(self, skipped: Collection[str]) -> None:
        group = self._group
        if group.size == 1:
            return
        # For each parameter, the first rank that uses it and the first that skips it. On the host.
        firsts = torch.full((2, len(self._names)), group.size, dtype=torch.int32)
        skips = torch.tensor([name in skipped for name in self._names] if skipped else False)
        firsts.masked_fill_(torch.stack([~skips, skips]).view(2, -1), group.index)
        work = dist.all_reduce(firsts, dist.ReduceOp.MIN, group.handle, async_op=True)
        self._sent = [earlier for earlier in self._sent if not earlier.is_completed()] + [work]
        if not skipped:
            return
        work.wait()
        for name, user, skipper in zip(self._names, *firsts.tolist(), strict=True):
            if max(user, skipper) < group.size:
                one, other = group.ranks[user], group.ranks[skipper]
                raise UserError(_different_paths(one, f"uses {name}", other, "skips it", self._advice))


def _different_paths(rank: int, event: str, other_rank: int, other_event: str, advice: str) -> str:
    return (
        f"backend: the ranks take different paths through the model: rank {rank} {event} where "
        f"rank {other_rank} {other_event}. {advice}"
    )
