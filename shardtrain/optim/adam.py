"""Adam's arithmetic, which SOAP runs in a rotated basis and Muon on what is not a matrix."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor


def adam_direction(
    state: Mapping[str, Tensor], grad: Tensor, step: int, betas: tuple[float, float], eps: float
) -> Tensor:
    """Advances `momentum` and `second_moment` in `state`, and returns their bias-corrected quotient."""
    beta1, beta2 = betas
    momentum = state["momentum"].lerp_(grad, 1 - beta1)
    second_moment = state["second_moment"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    correction1, correction2 = 1 - beta1**step, math.sqrt(1 - beta2**step)
    denominator = second_moment.sqrt().add_(eps * correction2).mul_(correction1 / correction2)
    return torch.div(momentum, denominator, out=denominator)
