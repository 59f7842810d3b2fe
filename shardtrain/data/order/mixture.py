"""Several sources, drawn from by weight. Each keeps its own position, whatever happens to the weights."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import ConcatDataset

from shardtrain.data.order.permutation import permute
from shardtrain.seeds import derive_seed

Positions = TypeVar("Positions", int, np.ndarray)


@dataclass(frozen=True)
class Cursor:
    """A source's place in its own order, at the start of a stage."""

    source: str
    """Identifies its samples."""
    weight: float
    taken: int
    shuffle: int | None
    """Numbers its shuffles. None for a source that the run began with alone, which keeps those it had."""


@dataclass(frozen=True)
class Stage:
    """A part of a run in which the weights stay the same. The sources take evenly spaced turns."""

    start: int
    """The samples that the run had seen before."""
    cursors: tuple[Cursor, ...]
    """The mixture's sources in order, then those that have left it, in case they come back."""

    def turns(self, positions: Positions) -> list[Positions]:
        """How many samples each source has given before these positions of the run."""
        weights, turns = [cursor.weight for cursor in self.cursors], []
        left: Any = positions - self.start
        for index, cursor in enumerate(self.cursors):
            share = cursor.weight and cursor.weight / sum(weights[index:])
            own: Any = int(left * share) if isinstance(left, int) else (left * share).astype(np.int64)
            turns.append(cursor.taken + own)
            left = left - own  # the later sources share the remaining positions, numbered anew
        return turns

    def followed_by(self, position: int, sources: Sequence[str], weights: Sequence[float]) -> "Stage":
        """The stage that holds from `position` on: this one, if the same sources keep their shares."""
        if _shares([(c.source, c.weight) for c in self.cursors])[: len(sources)] == _shares(
            list(zip(sources, weights, strict=True))
        ):
            return self
        others = [
            replace(cursor, weight=0.0, taken=taken)
            for cursor, taken in zip(self.cursors, self.turns(position), strict=True)
        ]
        cursors: list[Cursor] = []
        for source, weight in zip(sources, weights, strict=True):
            if known := next((cursor for cursor in others if cursor.source == source), None):
                others.remove(known)
            new = Cursor(source, 0.0, 0, shuffle=len(cursors) + len(others))
            cursors.append(replace(known or new, weight=weight))
        return Stage(position, (*cursors, *others))

    # The keys are part of the checkpoint format, whatever the fields are called.
    def stored(self) -> dict[str, Any]:
        sources = [
            {"id": each.source, "weight": each.weight, "taken": each.taken, "shuffle": each.shuffle}
            for each in self.cursors
        ]
        return {"start": self.start, "sources": sources}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Stage":
        cursors = (Cursor(s["id"], s["weight"], s["taken"], s["shuffle"]) for s in stored["sources"])
        return cls(stored["start"], tuple(cursors))


def first_stage(sources: Sequence[str], weights: Sequence[float]) -> Stage:
    return Stage(0, ()).followed_by(0, sources, weights)


def _shares(weights: list[tuple[str, float]]) -> list[tuple[str, float]]:
    total = sum(weight for _, weight in weights)
    return [(source, weight / total) for source, weight in weights]


class Mixture(ConcatDataset[Any]):
    """The sources end to end. `draw` says which of their samples to take when."""

    def __init__(self, sources: Sequence[Any], weights: Sequence[float], ids: Sequence[str] = ()) -> None:
        super().__init__(sources)
        self.ids = list(ids) or [str(index) for index in range(len(sources))]
        self.stages = [first_stage(self.ids, list(weights))]

    def scheduled(
        self, stage: Stage, weights: Mapping[int, Sequence[float]], samples_before: Callable[[int], int]
    ) -> "Mixture":
        """Goes on from `stage`, with the `weights` that hold from each of some steps on."""
        mixture = copy(self)
        mixture.stages = [stage]
        for step in sorted(weights):
            mixture.stages.append(
                mixture.stages[-1].followed_by(samples_before(step), self.ids, weights[step])
            )
        del mixture.stages[0]  # it is over, or else it is also the next
        return mixture

    def stage_before(self, position: int) -> Stage:
        """That of the last sample before `position`."""
        return next((stage for stage in reversed(self.stages) if stage.start < position), self.stages[0])

    def taken(self, position: int) -> list[int]:
        """How many samples each source has given before `position`."""
        return self.stage_before(position).turns(position)[: len(self.ids)]

    def draw(self, positions: np.ndarray, seed: int | None) -> np.ndarray:
        """The samples at `positions`, counted from the start of the run. Without a seed, nothing is shuffled.

        A source goes through all of its samples before it repeats one, whatever the epoch.
        """
        indices = np.zeros_like(
            positions
        )  # a block of steps may begin before the stage that a run resumes in
        of_stage = np.searchsorted([stage.start for stage in self.stages], positions, side="right") - 1
        for number in np.unique(of_stage[of_stage >= 0]).tolist():
            stage, places = self.stages[number], np.flatnonzero(of_stage == number)
            before, after = stage.turns(positions[places]), stage.turns(positions[places] + 1)
            for source, first in enumerate([0, *self.cumulative_sizes[:-1]]):
                its_turn = after[source] > before[source]
                turns, shuffle = before[source][its_turn], stage.cursors[source].shuffle
                indices[places[its_turn]] = first + self._sample_at(source, turns, shuffle, seed)
        return indices

    def _sample_at(self, source: int, turns: np.ndarray, shuffle: int | None, seed: int | None) -> np.ndarray:
        size = len(self.datasets[source])  # type: ignore[arg-type]
        laps, indices = np.divmod(turns, size)
        if seed is not None:
            for lap in np.unique(laps).tolist():
                in_lap, purpose = (
                    laps == lap,
                    ("order", lap + 1) if shuffle is None else ("mixture", shuffle, lap),
                )
                indices[in_lap] = permute(indices[in_lap], size, derive_seed(seed, *purpose))
        return indices
