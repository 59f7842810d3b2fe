"""SOAP (Vyas et al. 2024, arXiv 2409.11321)."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from shardtrain.config.schema.optimizer import SOAPConfig
from shardtrain.optim.base import Options, Shape, adam_direction
from shardtrain.optim.blockwise import BlockwiseOptimizer, Refresher, accumulate, transform
from shardtrain.optim.stacks import Batch, Slot

# Both are shares of a factor's trace, and lie above its rounding noise in fp32.
SHIFT = 1e-4  # Directions much weaker than this stay where they are in a refresh.
FLOOR = 1e-6  # A refresh does not shrink a direction's second moment much below this.


class SOAP(BlockwiseOptimizer):
    """Adam in the eigenbasis of Shampoo's factors. Until the first refresh of the basis it is AdamW.

    Its options are the keys of `optimizer.name: soap`, which docs/reference.md describes.
    """

    schema = SOAPConfig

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
        stacked: bool | None = None,
    ) -> None:
        super().__init__(params, locals())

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
            _refresh(batch, self.refresher)
        return directions


def _refresh(batch: Batch, refresher: Refresher) -> None:
    """Moves each basis towards its factor's eigenvectors, and carries Adam's moments along."""
    factors, bases = batch.per_dimension("factor"), batch.per_dimension("basis")
    turns = []
    for factor, basis in zip(factors, bases, strict=True):
        refreshed = refresher.compute(_by_qr, _by_cholesky, [_iterate(factor, basis)], basis)
        turns.append(basis.mT @ refreshed)
        basis.copy_(refreshed)

    momentum, second_moment = batch.state["momentum"], batch.state["second_moment"]
    momentum.copy_(transform(momentum, turns))
    # Squares do not rotate. This takes the old coordinates as uncorrelated, which blurs strong directions
    # into weak ones; the factors, which know each direction's total exactly, then sharpen them again.
    second_moment.copy_(transform(second_moment, [turn.square() for turn in turns]))
    for dim, (factor, basis) in enumerate(zip(factors, bases, strict=True), start=1):
        _match_totals(second_moment.movedim(dim, 1), ((factor @ basis) * basis).sum(dim=1))


def _iterate(factors: Tensor, bases: Tensor) -> Tensor:
    """One step of orthogonal iteration, before the result is made orthogonal.

    Where eigenvalues are equal or zero, `eigh` picks its vectors by the last bits of the gradients, and Adam
    steps differently in each pick. This has the same fixed points, and leaves such directions as they were.
    """
    traces = factors.diagonal(dim1=1, dim2=2).sum(dim=1).clamp(min=torch.finfo(factors.dtype).tiny)
    return torch.baddbmm(bases, factors / traces.view(-1, 1, 1), bases, beta=SHIFT)


def _by_qr(matrices: Tensor) -> Tensor:
    return torch.linalg.qr(matrices).Q


def _by_cholesky(matrices: Tensor) -> Tensor:
    """The Q of `qr`, but for the signs of its columns, which no step depends on.

    A Gram matrix squares the condition number. The shift keeps that near 1e8 at most, which float64 bears.
    """
    precise = matrices.double()
    upper, failures = torch.linalg.cholesky_ex(precise.mT @ precise, upper=True)
    result = torch.linalg.solve_triangular(upper, precise, upper=True, left=False).to(matrices.dtype)
    return result.masked_fill_(failures.view(-1, 1, 1) != 0, torch.nan)


def _match_totals(squares: Tensor, totals: Tensor) -> None:
    """Scales each `squares[block, i]` in place to sum to `totals[block, i]`, but for the floor."""
    sums = squares.reshape(*totals.shape, -1).sum(dim=2)
    floor = FLOOR * sums.sum(dim=1, keepdim=True) + torch.finfo(sums.dtype).tiny
    scales = (totals.clamp(min=0) + floor) / (sums + floor)
    squares.mul_(scales.view(*totals.shape, *[1] * (squares.ndim - 2)))
