"""The memory of a pass, as a line over the micro-batch's size."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardtrain.sizing.trace import Trace


@dataclass(frozen=True)
class Activations:
    fixed: int
    per_sample: int
    sent: int = 0  # in a pass of the first size, to the ranks that split it

    @classmethod
    def through(cls, sizes: Sequence[int], traces: Sequence[Trace]) -> "Activations":
        """The peaks at one or two sizes."""
        first, last = traces[0], traces[-1]
        per_sample = max(1, (last.peak - first.peak) // max(1, sizes[-1] - sizes[0]))
        return cls(first.peak - per_sample * sizes[0], per_sample, first.sent)

    def at(self, micro_batch_size: int) -> int:
        return self.fixed + self.per_sample * micro_batch_size
