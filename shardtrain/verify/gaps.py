"""How far two trajectories are apart, and how far rounding alone takes them."""

import math
from dataclasses import astuple, dataclass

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
    buffers: float | None  # the largest distance between two, relative
    evaluation: float | None  # of the held-out loss, relative. None: there is nothing to compare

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
            max(
                (_distance(run.buffers.get(name), buffer) for name, buffer in reference.buffers.items()),
                default=None,
            ),
            None
            if reference.eval_loss is None
            else _largest_relative([run.eval_loss or 0.0], [reference.eval_loss]),
        )

    def allowance(self, floor: float) -> "Gap":
        """What to tolerate, given that rounding alone made this gap."""
        movement = max(floor, NOISE_MARGIN * self.movement)
        # One number is too noisy a sample of the noise; weights that far apart can change these as much.
        loss, grad_norm, buffers, evaluation = (
            max(movement, NOISE_MARGIN * (gap or 0.0))
            for gap in (self.loss, self.grad_norm, self.buffers, self.evaluation)
        )
        return Gap(loss, grad_norm, math.inf, movement, buffers, evaluation)

    def within(self, allowed: "Gap") -> bool:
        return all((gap or 0.0) <= limit for gap, limit in zip(astuple(self), astuple(allowed), strict=True))


def _distance(buffer: Tensor | None, reference: Tensor) -> float:
    if buffer is None or buffer.shape != reference.shape:
        return math.inf
    differs = buffer != reference  # an infinity that both have is no distance
    apart = (buffer.double() - reference.double())[differs].norm().item()
    size = reference.double().nan_to_num(0, 0, 0).norm().item()
    return apart / max(size, 1.0) if math.isfinite(apart) else math.inf  # a mean may be zero but for rounding


def _largest_relative(values: list[float], references: list[float]) -> float:
    gaps = [abs(a - b) / (abs(b) or 1.0) for a, b in zip(values, references, strict=True)]
    return max(gaps) if all(map(math.isfinite, gaps)) else math.inf
