"""What each matrix optimizer asks of one H100 for a 1B model: counted without a GPU, and then estimated.

The optimizers step weightless tensors along their CUDA path, through a refresh. FLOPs, bytes and kernels are
counts. The share of a step is an estimate from the rates below, and no measurement.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from math import prod
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from scripts.benchmarks.common import Figures, Ratio, Settings
from shardtrain.optim import SOAP, DeMo, Muon, Shampoo, blockwise

RATIOS: list[Ratio] = []
PERIOD = 10
TOKENS, SEQ_LEN = 2**19, 2048
MODEL_FLOPS = 0.5 * 989e12  # a second, in the passes
# Three quarters of the data sheet's peaks. The batched solvers are given a tenth of float64's.
FLOPS = {"bfloat16": 742e12, "float32": 50e12, "float64": 50e12, "solver": 6.7e12}
BYTES = 2.5e12  # a second, for all that is no product
LAUNCH_S = 5e-6


class Work(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter[str]()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
        if function.is_view or "empty" in name or name == "_unsafe_view":
            return result
        tensors = [leaf for leaf in tree_leaves([args, result]) if isinstance(leaf, Tensor)]
        self.counts["kernels"] += 1
        if name in ("mm", "bmm", "baddbmm", "baddbmm_"):
            self.counts[str(result.dtype).removeprefix("torch.")] += 2 * result.numel() * args[-1].shape[-2]
            if name == "baddbmm" and (kwargs or {}).get("beta", 1):  # it first copies its addend
                self.counts.update(kernels=1, bytes=2 * result.nbytes)
        elif name in ("linalg_cholesky_ex", "linalg_solve_triangular"):
            self.counts["solver"] += args[0].numel() * args[0].shape[-1] // (3 if "cholesky" in name else 1)
        else:
            self.counts["bytes"] += sum(tensor.nbytes for tensor in tensors)
        return result


def measure(settings: Settings) -> Figures:
    width, layers = (64, 1) if settings.toy else (2048, 16)
    hidden = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)] * layers
    outer = [(24 * width, width)] * 2  # the embedding and the head
    token_flops = 6 * sum(map(prod, hidden + outer[1:])) + 12 * layers * width * SEQ_LEN
    passes_s = token_flops * TOKENS / MODEL_FLOPS
    figures: Figures = {}
    builders: dict[str, Callable[..., torch.optim.Optimizer]] = {
        "Shampoo": lambda groups: Shampoo(groups, start_preconditioning_step=1, precondition_frequency=3),
        "SOAP": lambda groups: SOAP(groups, precondition_frequency=3),
        "Muon": Muon,
        "DeMo": DeMo,
    }
    for name, build in builders.items():
        plain, refreshing = count_steps(build, hidden, outer)
        mean = {key: (plain[key] * (PERIOD - 1) + refreshing[key]) / PERIOD for key in plain | refreshing}
        seconds = sum(mean.get(kind, 0) / rate for kind, rate in FLOPS.items())
        seconds += mean["bytes"] / BYTES + mean["kernels"] * LAUNCH_S
        figures |= {f"{name}: TFLOP a step, {kind}": [mean[kind] / 1e12] for kind in FLOPS if kind in mean}
        figures[f"{name}: kernels in a plain step"] = [plain["kernels"]]
        figures[f"{name}: kernels in a refreshing step"] = [refreshing["kernels"]]
        figures[f"{name}: estimated % of a step"] = [100 * seconds / (seconds + passes_s)]
    return figures


def count_steps(
    build: Callable[..., torch.optim.Optimizer], hidden: Sequence[Any], outer: Sequence[Any]
) -> list[Counter[str]]:
    """The work of the second step, and of the third, which refreshes."""
    matrices, others = ([torch.empty(shape, device="meta") for shape in shapes] for shapes in (hidden, outer))
    for param in matrices + others:
        param.grad = torch.empty_like(param)
    optimizer, steps = build([{"params": matrices}, {"params": others, "use_muon": False}]), []
    # A weightless tensor has no value by which to tell whether a refresh has failed.
    with mock.patch.object(
        blockwise.Refresher, "compute", lambda _, __, products, inputs, last: products(*inputs)
    ):
        for _ in range(3):
            with Work() as work:
                optimizer.step()
            steps.append(work.counts)
    return steps[1:]
