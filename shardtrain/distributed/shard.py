"""A range of a parameter, and the one thing that every backend exposes: a range with its values."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, slots=True)
class Range:
    """A contiguous, maybe empty, run of a parameter's flattened elements."""

    name: str
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def overlap(self, other: "Range") -> "Range":
        start = max(self.start, other.start)
        return Range(self.name, start, max(start, min(self.stop, other.stop)))


@dataclass(slots=True, eq=False)
class Shard:
    """A range that this rank holds."""

    name: str
    shape: torch.Size  # of the whole parameter
    start: int
    weight: torch.Tensor  # flat, fp32, and a view: writing to it trains the model
    trainable: bool = True
    grad: torch.Tensor | None = None  # flat, fp32, averaged over the ranks; set between the passes and commit

    @property
    def stop(self) -> int:
        return self.start + self.weight.numel()

    @property
    def range(self) -> Range:
        return Range(self.name, self.start, self.stop)

    def rows(self) -> torch.Tensor:
        """The weight in the parameter's own dimensions. For a shard of whole rows."""
        is_whole = self.weight.numel() == self.shape.numel()
        return self.weight.view(self.shape if is_whole else (-1, *self.shape[1:]))


def even_range(length: int, index: int, ranks: int) -> tuple[int, int]:
    """Start and stop of a rank's range when all but the last ones are equal, as FSDP and ZeRO-3 cut them."""
    size = -(-length // ranks)
    return min(index * size, length), min((index + 1) * size, length)


def balanced_sizes(length: int, ranks: int) -> tuple[int, ...]:
    """Each rank's share, when they differ by at most one."""
    return tuple(length // ranks + (index < length % ranks) for index in range(ranks))
