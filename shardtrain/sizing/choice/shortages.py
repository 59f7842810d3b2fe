"""What running out of memory says about the other layouts."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardtrain.sizing.choice.layouts import Layout
from shardtrain.sizing.peak import Peak

MOST_RECOVERIES = 6  # of one command
MARGIN = 1.5  # by which the first shortage is taken to have missed; the next by its square, and so on
HELD_MARGIN = 1.1  # outside a pass, where no sample is to blame


@dataclass(frozen=True)
class Shortage:
    """A layout that ran out, and what had been predicted for it. These are the keys of its record."""

    overrides: list[str]
    world_size: int
    micro_batch_size: int
    memory: int
    held: int
    activations: int
    rank: int = 0
    in_pass: bool = True

    @classmethod
    def of(cls, layout: Layout, peak: Peak, memory: int) -> "Shortage":
        plan = layout.plan
        return cls(
            layout.overrides, plan.world_size, plan.micro_batch_size, memory, peak.held, peak.activations
        )

    def is_of(self, layout: Layout, memory: int) -> bool:
        same = (self.overrides, self.world_size) == (layout.overrides, layout.plan.world_size)
        return same and memory <= self.memory

    def spares(self, layout: Layout, peak: Peak, memory: int, margin: float) -> bool:
        """Whether this other layout would have come through."""
        if not self.in_pass:
            return peak.held * HELD_MARGIN * self.memory / max(1, self.held) <= memory
        if (
            layout.plan.micro_batch_size * margin <= self.micro_batch_size
            and peak.held <= HELD_MARGIN * self.held
        ):
            return True
        if not self.activations:
            return False
        underrated = margin * max(1, (self.memory - self.held) / self.activations)
        return peak.held + underrated * peak.activations <= memory


def spared_by_all(shortages: Sequence[Shortage], layout: Layout, peak: Peak, memory: int) -> bool:
    return all(
        shortage.spares(layout, peak, memory, MARGIN**count) for count, shortage in enumerate(shortages, 1)
    )
