"""A step's batch, and how it is cut over ranks and passes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardtrain.data.order.ramp import Ramp


@dataclass(frozen=True, slots=True)
class MicroBatch:
    """The input of one forward pass."""

    data: Any
    """The collated samples, on the host."""
    samples: int
    """0 for a filler: a pass at weight zero, run because other ranks wait in its collectives."""
    offset: int
    """The place of its first sample in the global batch."""
    held_out_set: str | None = field(default=None, kw_only=True)
    """The name of the set in `data.eval` that its samples are from."""
    drawn_at: tuple[int, ...] = ()
    """If that batch was grouped by length: where each of its samples stood before."""

    def place_of(self, sample: int) -> int:
        """In the global batch as it was drawn, which is the same on any layout."""
        return self.drawn_at[sample] if self.drawn_at else self.offset + sample


@dataclass(frozen=True, slots=True)
class StepBatch:
    """One rank's share of an optimizer step."""

    micro_batches: list[MicroBatch]
    """As many on every rank, and at least one."""
    epoch: int
    samples_seen: int
    """Over all ranks, this step included."""
    position: dict[str, Any] = field(default_factory=dict)
    """What, besides the step, a resume needs. JSON, the same on every rank."""
    metrics: dict[str, float] = field(default_factory=dict)
    """How far each source of a mixture has come."""


class PassRange(NamedTuple):
    """The samples of a global batch that one pass takes."""

    start: int
    stop: int
    filler: bool = False

    @property
    def samples(self) -> int:
        return 0 if self.filler else self.stop - self.start


@dataclass(frozen=True)
class BatchLayout:
    train_batch_size: int
    micro_batch_size: int
    rank: int
    world_size: int
    parts: int = 1
    """Runs of ranks that each train on their own consecutive part of the batch: DeMo's or DiLoCo's."""
    sharing: int = 1
    """Consecutive processes that take the same samples. `rank` and `world_size` count them as one."""
    ramp: Ramp = field(default_factory=Ramp)
    independent: bool = False
    """Whether the parts must not wait for each other."""
    by_length: bool = False
    """Whether a step's samples are dealt to its passes by their length."""

    def size_at(self, step: int) -> int:
        return self.ramp.size_at(step, self.train_batch_size)

    def cuts(self, samples: int) -> list[PassRange]:
        """This rank's passes over a global batch of `samples`.

        A part is cut into micro-batches before they are dealt out, so they are the same on any rank count.
        """
        ranks_per_part = self.world_size // self.parts
        part, rank_in_part = divmod(self.rank, ranks_per_part)
        of_part = self.micro_batches(even_share(samples, self.parts, part))
        mine = [of_part[index] for index in even_share(len(of_part), ranks_per_part, rank_in_part)]

        of_largest_part = self.micro_batches(even_share(samples, self.parts, 0))
        passes = len(even_share(len(of_largest_part), ranks_per_part, 0))
        return mine + [of_largest_part[0]._replace(filler=True)] * (passes - len(mine))

    def micro_batches(self, span: range) -> list[PassRange]:
        size = self.micro_batch_size
        return [PassRange(start, min(start + size, span.stop)) for start in span[::size]]


def even_share(count: int, shares: int, index: int) -> range:
    """The `index`-th of `shares` consecutive runs that cover `range(count)`; the longer ones come first."""
    size, spare = divmod(count, shares)
    start = index * size + min(index, spare)
    return range(start, start + size + (index < spare))
