"""How far two trajectories are apart, and how far rounding alone takes them."""

import math
from dataclasses import dataclass

from torch import Tensor

from shardtrain.verify.plain_loop import Trajectory

# Two runs that differ by rounding end about equally far apart each time; this leaves room for chance.
NOISE_MARGIN = 5.0


@dataclass(frozen=True)
class Gap:
    loss: float  # the largest over the steps, relative
    grad_norm: float  # likewise
    largest_weight: float  # absolute
    movement: float  # the distance between the weights, as a share of how far training moved them

    @classmethod
    def between(cls, run: Trajectory, reference: Trajectory, initial: dict[str, Tensor]) -> "Gap":
        apart = moved = largest = 0.0
        for name, weight in reference.weights.items():
            difference = (run.weights[name] - weight).double()
            apart += difference.square().sum().item()
            moved += (weight - initial[name]).double().square().sum().item()
            largest = max(largest, difference.abs().max().item() if difference.numel() else 0.0)
        return cls(
            _largest_relative(run.losses, reference.losses),
            _largest_relative(run.grad_norms, reference.grad_norms),
            largest,
            math.sqrt(apart / (moved or 1.0)),
        )

    def allowance(self, floor: float) -> "Gap":
        """What to tolerate, given that rounding alone made this gap."""
        loss, grad_norm, movement = (
            max(floor, NOISE_MARGIN * gap) for gap in (self.loss, self.grad_norm, self.movement)
        )
        # One number is too noisy a sample of the noise; weights that far apart can change these as much.
        return Gap(max(loss, movement), max(grad_norm, movement), math.inf, movement)

    def within(self, allowed: "Gap") -> bool:
        return (
            self.loss <= allowed.loss
            and self.grad_norm <= allowed.grad_norm
            and self.movement <= allowed.movement
        )


def _largest_relative(values: list[float], references: list[float]) -> float:
    gaps = [abs(a - b) / (abs(b) or 1.0) for a, b in zip(values, references, strict=True)]
    return max(gaps) if all(map(math.isfinite, gaps)) else math.inf
