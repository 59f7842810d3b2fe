"""Where each range of each parameter is stored."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from shardtrain.checkpoint.format import Holder, Record, StoredSection, StoredTensor, Table


@dataclass(frozen=True, slots=True)
class StoredRange:
    """A record, as one rank wrote it."""

    start: int
    stop: int
    tree: Any
    tensors: dict[str, StoredTensor]
    holder: Holder


@dataclass(frozen=True, slots=True)
class _Run:
    """A record that several ranks wrote, each for the range after the last one's."""

    start: int
    record: Record
    table: Table
    holders: list[Holder]

    def overlapping(self, start: int, stop: int) -> Iterator[StoredRange]:
        length = self.record["length"]
        first, last = max(0, (start - self.start) // length), (stop - 1 - self.start) // length
        for index, holder in enumerate(self.holders[first : last + 1], first):
            begin = self.start + index * length
            yield StoredRange(begin, begin + length, self.record["tree"], self.table["tensors"], holder)


class SectionIndex:
    def __init__(self, section: StoredSection) -> None:
        self._section = section
        self.replicas = 1 + max((holder["replica"] for holder in section["holders"]), default=0)
        self._runs: dict[int, dict[str, list[_Run]]] = {}  # by replica, once it is asked for, and by name

    def overlapping(self, name: str, start: int, stop: int, replica: int) -> list[StoredRange]:
        if replica not in self._runs:
            self._runs[replica] = self._find_runs(replica)
        runs = self._runs[replica].get(name, [])
        first = max(0, bisect_right(runs, start, key=lambda run: run.start) - 1)
        last = bisect_right(runs, stop - 1, key=lambda run: run.start)
        return [stored for run in runs[first:last] for stored in run.overlapping(start, stop)]

    def written_by(self, rank: int) -> dict[str, StoredRange]:
        """For sections of whole tensors."""
        return {
            record["name"]: StoredRange(0, record["length"], record["tree"], table["tensors"], holder)
            for holder in self._section["holders"]
            if holder["rank"] == rank
            for table in [self._section["tables"][holder["table"]]]
            for record in table["records"]
        }

    def first(self, replica: int) -> StoredRange:
        ranks = (holder["rank"] for holder in self._section["holders"] if holder["replica"] == replica)
        return next(stored for rank in ranks for stored in self.written_by(rank).values())

    def _find_runs(self, replica: int) -> dict[str, list[_Run]]:
        holders = [holder for holder in self._section["holders"] if holder["replica"] == replica]
        runs = defaultdict(list)
        neighbours = groupby(enumerate(holders), lambda pair: (pair[1]["table"], pair[1]["shard"] - pair[0]))
        for (number, _), pairs in neighbours:
            table, alike = self._section["tables"][number], [holder for _, holder in pairs]
            for record in table["records"]:
                start = alike[0]["shard"] * record["length"] if record["start"] is None else record["start"]
                runs[record["name"]].append(_Run(start, record, table, alike))
        return {name: sorted(found, key=lambda run: run.start) for name, found in runs.items()}
