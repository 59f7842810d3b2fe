"""The one thing that every backend exposes."""

from dataclasses import dataclass

import torch


@dataclass(slots=True, eq=False)
class Shard:
    """What one rank holds of a parameter: a contiguous, maybe empty, range of its flattened elements."""

    name: str
    shape: torch.Size
    start: int
    weight: torch.Tensor  # flat, fp32, and a view: writing to it trains the model
    trainable: bool = True
    grad: torch.Tensor | None = None  # flat, fp32, averaged over the ranks; set between the passes and commit

    @property
    def stop(self) -> int:
        return self.start + self.weight.numel()


def even_range(length: int, index: int, parts: int) -> tuple[int, int]:
    """Start and stop of a part when all but the last parts are equal, as FSDP and ZeRO-3 cut them."""
    size = -(-length // parts)
    return min(index * size, length), min((index + 1) * size, length)
