"""Which ranks do what."""

from dataclasses import dataclass
from math import isqrt


@dataclass(frozen=True)
class ParallelDims:
    """The first four are the device mesh's dimensions, outermost first: consecutive ranks differ in `tp`.

    `cp` and `ep` take no ranks of their own. They group neighbours among those that average their gradients.
    """

    dp_outer: int = 1  # these do not average their gradients, and agree in another way, such as DeMo's
    dp_replicate: int = 1  # these hold the same shard, and average its gradient
    dp_shard: int = 1  # an engine shards over these; with `tp`, they hold one copy of the model
    tp: int = 1  # these split each tensor, and share their samples
    cp: int = 1  # of `dp`: these split each sequence, and share their samples
    ep: int = 1  # of `replica`: these split each layer's experts, and have tokens of their own
    independent: bool = False  # whether those along `dp_outer` take steps without waiting for each other

    @property
    def dp(self) -> int:
        """How many ranks' gradients are averaged."""
        return self.dp_replicate * self.dp_shard

    @property
    def replica(self) -> int:
        """How many ranks hold one copy of the model between them."""
        return self.dp_shard * self.tp

    @property
    def ranks_per_sample(self) -> int:
        """So many consecutive ranks take the same samples."""
        return self.cp * self.tp


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
