"""The `sync` section."""

from typing import Annotated, Literal

from pydantic import Field

from shardtrain.config.schema.base import AnyCase, Count, Number, Positive, Section, Whole


class SyncConfig(Section):
    """For a slow link: replicas train on their own, and agree once in many steps."""

    name: Annotated[Literal["diloco"] | None, AnyCase] = None
    """Default: the replicas agree in every step."""
    every: Count = 30
    """Steps between two syncs. A run also ends with one."""
    lr: Positive = 0.7
    """Of the outer step, which moves the shared weights towards the mean of the replicas'."""
    momentum: Annotated[float, Field(ge=0, lt=1), Number] = 0.9
    """Nesterov momentum of the outer step."""
    compression_bits: Annotated[Literal[1, 2, 4, 8] | None, Whole] = None
    """Send so many bits for each weight, and what that loses in the next sync. Default: all 32."""
    offload: bool = False
    """Keep the shared weights and the outer momentum in host memory."""

    def __str__(self) -> str:
        bits = f", in {self.compression_bits} bits a weight" if self.compression_bits else ""
        return f"DiLoCo every {self.every} steps{bits}, outer lr {self.lr:g}, momentum {self.momentum:g}"
