"""Telling the rank that is stuck from those that wait for it."""

import os
import socket
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass

from shardtrain.distributed.flight_recorder import issued_collectives
from shardtrain.distributed.rendezvous import name_ranks

_WAITING_IN = tuple(f"{os.sep}torch{os.sep}{name}{os.sep}" for name in ("distributed", "autograd", "cuda"))


@dataclass(frozen=True)
class RankProgress:
    """How far a rank's main thread has come."""

    collectives: dict[str, int]
    ticks: int
    idle_s: float  # since its last tick
    in_torch: bool  # in a part of torch that waits for other ranks
    host: str
    line: str

    @classmethod
    def here(cls, ticks: int, idle_s: float, activity: str | None = None) -> "RankProgress":
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        code = frame.f_code
        in_torch = any(folder in code.co_filename for folder in _WAITING_IN)
        line = f"{code.co_name} ({code.co_filename}:{frame.f_lineno})"
        line = f"{activity}, in {line}" if activity else line
        return cls(issued_collectives(), ticks, idle_s, in_torch, socket.gethostname(), line)


def name_the_stalled(positions: Mapping[int, RankProgress]) -> str:
    """A rank that has issued a collective which another has not is waiting, wherever its thread is.

    On a GPU that is in no collective, but in the next copy to the host.
    """
    fewest: dict[str, int] = {}
    for position in positions.values():
        for group, count in position.collectives.items():
            fewest[group] = min(count, fewest.get(group, count))

    def progress(position: RankProgress) -> tuple[bool, bool, int]:
        ahead = any(count > fewest[group] for group, count in position.collectives.items())
        return ahead, position.in_torch, position.ticks

    least = min(map(progress, positions.values()))
    stalled = sorted(rank for rank, position in positions.items() if progress(position) == least)
    first = positions[stalled[0]]
    if len(stalled) == len(positions):
        return (
            "No rank is behind the others, so all are slow, or a GPU or the network is stuck. "
            f"Rank {stalled[0]} is in {first.line}."
        )
    also = f" As far behind: {name_ranks(stalled[1:])}." if stalled[1:] else ""
    return f"Rank {stalled[0]} is stalled on {first.host}, in {first.line}.{also}"
