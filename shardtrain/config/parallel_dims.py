"""Which ranks do what."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ParallelDims:
    """The sizes of the device mesh's dimensions, outermost first. Consecutive ranks differ in the last."""

    dp_outer: int = 1  # these do not average their gradients, and agree in another way, such as DeMo's
    dp_replicate: int = 1  # these hold the same shard, and average its gradient
    dp_shard: int = 1  # these hold one copy of the model between them

    @property
    def dp(self) -> int:
        """How many ranks' gradients are averaged."""
        return self.dp_replicate * self.dp_shard
