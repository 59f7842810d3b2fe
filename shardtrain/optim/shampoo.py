"""Shampoo (Gupta et al. 2018), with the blocks and grafting of Shi et al. 2023 (arXiv 2309.06497)."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from shardtrain.config.schema.optimizer import ShampooConfig
from shardtrain.optim.base import Options, Shape
from shardtrain.optim.blockwise import BlockwiseOptimizer, accumulate, transform
from shardtrain.optim.roots import root_by_eigh, root_by_products
from shardtrain.optim.stacks import Batch, Slot

# Eigenvalues are known to a few units of rounding of the largest one. This many are safely above that.
NOISE_FLOOR_ULPS = 16


class Shampoo(BlockwiseOptimizer):
    """Multiplies each block's momentum by an inverse root of the gradient's covariance along each dimension.

    Its options are the keys of `optimizer.name: shampoo`, which docs/reference.md describes.
    """

    schema = ShampooConfig

    def __init__(
        self,
        params: ParamsT,
        lr: float = 3e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-12,
        weight_decay: float = 0.0,
        max_preconditioner_dim: int = 1024,
        precondition_frequency: int = 10,
        start_preconditioning_step: int = 10,
        grafting: str = "adam",
        grafting_beta2: float = 0.99,
        grafting_eps: float = 1e-8,
        stacked: bool | None = None,
    ) -> None:
        super().__init__(params, locals())

    @staticmethod
    def slots(block: Shape, options: Options) -> dict[str, Slot]:
        slots = {"momentum": Slot(block)}
        if options["grafting"] in ("adam", "adagrad"):
            slots["second_moment"] = Slot(block)
        for dim, side in enumerate(block):
            slots[f"factor{dim}"] = Slot((side, side))
            slots[f"root{dim}"] = Slot((side, side), identity=True)
        return slots

    def directions(self, batch: Batch, options: Options) -> Tensor:
        beta1, beta2 = options["betas"]
        step, start = batch.step, options["start_preconditioning_step"]
        grads = batch.gradients()
        factors, roots = batch.per_dimension("factor"), batch.per_dimension("root")

        accumulate(factors, grads, beta2)
        if step == start or (step > start and step % options["precondition_frequency"] == 0):
            resolution = NOISE_FLOOR_ULPS * torch.finfo(grads.dtype).eps
            by_eigh, by_products = (
                partial(method, degree=2 * len(roots), eps=options["eps"], resolution=resolution)
                for method in (root_by_eigh, root_by_products)
            )
            for factor, root in zip(factors, roots, strict=True):
                root.copy_(self.refresher.compute(by_eigh, by_products, [factor / _bias(beta2, step)], root))

        # Both directions are linear in the momentum, so its bias is corrected last, along with the length.
        momentum = batch.state["momentum"].lerp_(grads, 1 - beta1)
        grafted = _grafted(batch, grads, options)
        if step < start:
            return grafted / _bias(beta1, step)
        directions = transform(momentum, roots)
        if options["grafting"] == "none":
            return directions.div_(_bias(beta1, step))
        lengths = _norms(directions)
        return directions.mul_(torch.where(lengths > 0, _norms(grafted) / lengths, 0) / _bias(beta1, step))


def _grafted(batch: Batch, grads: Tensor, options: Options) -> Tensor:
    """The grafted method's direction for the uncorrected momentum. Overwrites `grads`."""
    momentum = batch.state["momentum"]
    if options["grafting"] in ("sgd", "none"):
        return momentum
    decay = options["grafting_beta2"] if options["grafting"] == "adam" else 1
    second_moment = batch.state["second_moment"].mul_(decay).addcmul_(grads, grads, value=1 - decay or 1)
    denominator = torch.sqrt(second_moment, out=grads).div_(math.sqrt(_bias(decay, batch.step)))
    return torch.div(momentum, denominator.add_(options["grafting_eps"]), out=grads)


def _bias(decay: float, step: int) -> float:
    """The total weight in a moving average. A decay of 1 stands for a plain sum, which is not corrected."""
    return 1 - decay**step or 1


def _norms(blocks: Tensor) -> Tensor:
    return torch.linalg.vector_norm(blocks, dim=tuple(range(1, blocks.ndim)), keepdim=True)
