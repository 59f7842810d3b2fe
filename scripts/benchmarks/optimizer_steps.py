"""The cost of one optimizer step on one core: ours, pytorch-optimizer's, and the bare linear algebra.

The weights are the matrices of six transformer layers of width 256: 4.7M in all. A round is one period of the
preconditioner, so it holds exactly one decomposition. Times are CPU seconds, to ignore other processes.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import pytorch_optimizer as peer
import torch
import torch.distributed as dist
from pytorch_optimizer.optimizer.shampoo import LayerWiseGrafting
from torch import Tensor

from scripts.benchmarks.common import Figures, Ratio, Settings
from shardtrain.optim import SOAP, DeMo, Shampoo

Step = Callable[[], object]


@dataclass(frozen=True)
class Work:
    layers: int = 6
    width: int = 256
    block: int = 128
    period: int = 10
    rounds: int = 3

    @property
    def shapes(self) -> list[tuple[int, int]]:
        width = self.width
        return [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)] * self.layers


TOY = Work(layers=1, width=16, block=8, period=2, rounds=2)


RATIOS = [
    Ratio("Shampoo: the peer / ours", "shampoo/pytorch-optimizer", "shampoo", at_least=1.5),
    Ratio("Shampoo: ours / bare", "shampoo", "shampoo/bare", at_most=1.4),
    Ratio("SOAP: the peer as shipped / ours", "soap/pytorch-optimizer-unblocked", "soap", at_least=2),
    Ratio("SOAP: the peer given our blocks / ours", "soap/pytorch-optimizer", "soap"),
    Ratio("SOAP: ours / bare", "soap", "soap/bare"),
    Ratio("DeMo: the peer / ours", "demo/pytorch-optimizer", "demo", at_least=2),
]


def measure(settings: Settings) -> Figures:
    """Milliseconds a step, for each contender and round."""
    work = TOY if settings.toy else Work()
    with one_thread(), one_rank():
        steps = contenders(work)
        for step in steps.values():
            step()  # Allocates the state.
        figures: Figures = {name: [] for name in steps}
        for _, (name, step) in itertools.product(range(work.rounds), steps.items()):
            start = time.process_time()
            for _ in range(work.period):
                step()
            figures[name].append((time.process_time() - start) / work.period * 1e3)
    return figures


def contenders(work: Work) -> dict[str, Step]:
    generator = torch.Generator().manual_seed(0)
    grads = [[torch.randn(shape, generator=generator) for shape in work.shapes] for _ in range(3)]
    blocked: dict[str, Any] = {"max_preconditioner_dim": work.block, "precondition_frequency": work.period}
    peer_shampoo = partial(
        peer.ScalableShampoo,
        betas=(0.9, 0.99),
        block_size=work.block,
        start_preconditioning_step=1,
        preconditioning_compute_steps=work.period,
        graft_type=LayerWiseGrafting.RMSPROP,
        nesterov=False,
    )
    peer_soap = partial(peer.SOAP, betas=(0.9, 0.99), weight_decay=0.0, precondition_frequency=work.period)
    # The peer's SOAP has no blocks. Handing it the blocks as parameters gives it the same arithmetic.
    block_grads = [list(as_blocks(step, work.block)) for step in grads]
    blocks = as_blocks(grads[0], work.block)
    return {
        "shampoo": stepper(partial(Shampoo, start_preconditioning_step=1, **blocked), grads),
        "shampoo/pytorch-optimizer": stepper(peer_shampoo, grads),
        "shampoo/bare": bare(blocks, 1, torch.linalg.eigh, work.period),
        "soap": stepper(partial(SOAP, **blocked), grads),
        "soap/pytorch-optimizer": stepper(peer_soap, block_grads),
        "soap/pytorch-optimizer-unblocked": stepper(peer_soap, grads),
        "soap/bare": bare(blocks, 2, torch.linalg.qr, work.period),
        "demo": stepper(DeMo, grads),
        "demo/pytorch-optimizer": stepper(peer.DeMo, grads),
    }


def stepper(build: Callable[[list[Tensor]], torch.optim.Optimizer], grads: list[list[Tensor]]) -> Step:
    params = [torch.zeros_like(grad, requires_grad=True) for grad in grads[0]]
    optimizer = build(params)
    # Some peers overwrite the gradients, so each contender has its own.
    feed = itertools.cycle([[grad.clone() for grad in step] for step in grads])

    def step() -> None:
        for param, grad in zip(params, next(feed), strict=True):
            param.grad = grad
        optimizer.step()

    return step


def bare(blocks: Tensor, rotations: int, decompose: Callable[[Tensor], object], period: int) -> Step:
    """Two factors and some two-sided products a step, and two decompositions a period: nothing else."""
    left, right, half, result = (torch.empty_like(blocks) for _ in range(4))
    numbers = itertools.count(1)

    def step() -> None:
        torch.bmm(blocks, blocks.mT, out=left)
        torch.bmm(blocks.mT, blocks, out=right)
        for _ in range(rotations):
            torch.bmm(torch.bmm(left, blocks, out=half), right, out=result)
        if next(numbers) % period == 0:
            decompose(left)
            decompose(right)

    return step


def as_blocks(matrices: list[Tensor], side: int) -> Tensor:
    return torch.cat([m.unfold(0, side, side).unfold(1, side, side).flatten(0, 1) for m in matrices])


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def one_rank() -> Iterator[None]:
    """The peer's DeMo needs a process group even when it is alone."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
