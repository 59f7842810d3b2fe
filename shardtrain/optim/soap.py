"""SOAP (Vyas et al. 2024, arXiv 2409.11321)."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from shardtrain.optim.adam import adam_direction
from shardtrain.optim.blocks import Shape
from shardtrain.optim.blockwise import BlockwiseOptimizer
from shardtrain.optim.factors import accumulate, decompose, transform
from shardtrain.optim.options import BETAS, COUNT, NON_NEGATIVE, POSITIVE, Options
from shardtrain.optim.stacks import Batch, Slot


class SOAP(BlockwiseOptimizer):
    """Adam in the eigenbasis of Shampoo's factors. Until the first refresh of the basis it is AdamW.

    Args:
        lr: Learning rate.
        betas: Decay of the momentum, and of the squared gradients and the factors.
        eps: Added to the denominator.
        weight_decay: Decoupled weight decay.
        max_preconditioner_dim: Longest side of a block.
        precondition_frequency: Steps between refreshes of the basis.
    """

    rules: ClassVar = {
        "lr": NON_NEGATIVE,
        "betas": BETAS,
        "eps": POSITIVE,
        "weight_decay": NON_NEGATIVE,
        "max_preconditioner_dim": COUNT,
        "precondition_frequency": COUNT,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float = 3e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_preconditioner_dim: int = 1024,
        precondition_frequency: int = 10,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "max_preconditioner_dim": max_preconditioner_dim,
            "precondition_frequency": precondition_frequency,
        }
        super().__init__(params, defaults)

    @staticmethod
    def slots(block: Shape, options: Options) -> dict[str, Slot]:
        # Both moments are kept in the basis, which saves a rotation in every step.
        slots = {"momentum": Slot(block), "second_moment": Slot(block)}
        for dim, side in enumerate(block):
            slots[f"factor{dim}"] = Slot((side, side))
            slots[f"basis{dim}"] = Slot((side, side), identity=True)
        return slots

    def directions(self, batch: Batch, options: Options) -> Tensor:
        grads, bases = batch.gradients(), batch.per_dimension("basis")
        accumulate(batch.per_dimension("factor"), grads, options["betas"][1])
        rotated = transform(grads, bases)
        rotated = adam_direction(batch.state, rotated, batch.step, options["betas"], options["eps"])
        directions = transform(rotated, [basis.mT for basis in bases])
        if batch.step % options["precondition_frequency"] == 0:
            _refresh(batch)
        return directions


def _refresh(batch: Batch) -> None:
    turns = []
    for factor, basis in zip(batch.per_dimension("factor"), batch.per_dimension("basis"), strict=True):
        refreshed = decompose(lambda f: torch.linalg.eigh(f).eigenvectors, factor, fallback=basis)
        turns.append(basis.mT @ refreshed)
        basis.copy_(refreshed)
    momentum, second_moment = batch.state["momentum"], batch.state["second_moment"]
    momentum.copy_(transform(momentum, turns))
    second_moment.copy_(transform(second_moment, [turn.square() for turn in turns]))
