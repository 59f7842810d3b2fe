"""Muon (Jordan et al. 2024) for matrices, and AdamW for the rest."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from shardtrain.config.schema.optimizer import MuonConfig
from shardtrain.optim.base import (
    BaseOptimizer,
    Group,
    Options,
    Shape,
    adam_direction,
    batch_elements,
    descend,
    gradient,
    is_stack,
    pack,
    state_dtype,
)

QUINTIC = (3.4445, -4.7750, 2.0315)
MIN_NORM = 1e-7
STEPS_ON_GRAMS = 3
DEFAULT_ADAMW_LR_RATIO = {"original": 0.15, "match_rms_adamw": 1.0}


class Muon(BaseOptimizer):
    """Steps each matrix along its orthogonalized momentum. A convolution is a matrix of (out, the rest).

    A matrix's state is `momentum`. That of a tensor under AdamW is `step`, `momentum` and `second_moment`.

    Its options are the keys of `optimizer.name: muon`, which docs/reference.md describes.
    Here `ns_precision="auto"` means bf16 on CUDA alone, and `use_muon=None` takes every tensor of two or more
    dimensions. Set it to False in a group of the embeddings and the head, which train better under AdamW.
    """

    schema = MuonConfig

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.02,
        *,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        ns_precision: str = "bf16",
        adjust_lr_fn: str = "original",
        use_muon: bool | None = None,
        adamw_lr_ratio: float | None = None,
        adamw_betas: tuple[float, float] = (0.9, 0.99),
        adamw_eps: float = 1e-8,
        stacked: bool | None = None,
    ) -> None:
        super().__init__(params, locals())

    @classmethod
    def state_shapes(cls, shape: Sequence[int], options: Options) -> dict[str, Shape]:
        keys = ["momentum"] if _uses_muon(shape, options) else ["momentum", "second_moment"]
        return dict.fromkeys(keys, tuple(shape))

    @staticmethod
    def independent_rows(shape: Sequence[int], options: Options) -> int | None:
        return 1 if len(shape) and not _uses_muon(shape, options) else None

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        for param in group["params"]:
            if group["use_muon"] and param.ndim < 2:
                raise ValueError(
                    f"Muon: use_muon=True needs matrices, not a tensor of shape {tuple(param.shape)}. "
                    "Leave it at None to send such tensors to AdamW."
                )

    def update(self) -> None:
        for group in self.param_groups:
            matrices = defaultdict(list)
            for param in group["params"]:
                if param.grad is None or not param.numel():
                    continue
                if _uses_muon(param.shape, group):
                    matrices[param.shape, param.device, param.dtype].append(param)
                else:
                    self._step_adamw(param, group)
            for alike in matrices.values():
                for batch in pack(alike, Tensor.numel, batch_elements(alike[0].device)):
                    self._step_matrices(batch, group)

    def _step_matrices(self, params: list[Tensor], options: Options) -> None:
        first, decay = params[0], options["momentum"]
        updates = first.new_empty((len(params), *first.shape), dtype=_iteration_dtype(first, options))
        for param, update in zip(params, updates, strict=True):
            grad = gradient(param)
            momentum = self.state_of(param, options)["momentum"].lerp_(grad, 1 - decay)
            update.copy_(grad.lerp(momentum, decay) if options["nesterov"] else momentum)

        matrices = updates.flatten(0, -3) if is_stack(first.shape, options) else updates.flatten(2)
        directions = orthogonalize(matrices, options["ns_steps"])
        _, rows, columns = directions.shape
        if options["adjust_lr_fn"] == "original":
            scale = math.sqrt(max(1, rows / columns))
        else:
            scale = 0.2 * math.sqrt(max(rows, columns))
        for param, direction in zip(params, directions.chunk(len(params)), strict=True):
            descend(param, direction.view(param.shape), options, scale)

    def _step_adamw(self, param: Tensor, options: Options) -> None:
        grad, state = gradient(param), self.state_of(param, options)
        state["step"] = state.get("step", 0) + 1
        direction = adam_direction(state, grad, state["step"], options["adamw_betas"], options["adamw_eps"])
        ratio = options["adamw_lr_ratio"]
        if ratio is None:
            ratio = DEFAULT_ADAMW_LR_RATIO[options["adjust_lr_fn"]]
        descend(param, direction, {"lr": options["lr"] * ratio, "weight_decay": options["weight_decay"]})


def orthogonalize(matrices: Tensor, steps: int) -> Tensor:
    """Brings the singular values of each matrix near 1 by Newton-Schulz iterations."""
    tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if tall else matrices
    wide = wide / torch.linalg.matrix_norm(wide, keepdim=True).clamp(min=MIN_NORM)
    # Gram matrices square the condition number, which bf16 cannot bear at all and fp32 for a few steps.
    on_grams = wide.dtype != torch.bfloat16 and wide.shape[2] >= 2 * wide.shape[1]
    stride = STEPS_ON_GRAMS if on_grams else 1
    for done in range(0, steps, stride):
        wide = _iterate(wide, min(stride, steps - done))
    return wide.mT if tall else wide


def _iterate(wide: Tensor, steps: int) -> Tensor:
    """A step multiplies by a polynomial of the small Gram matrix, so several can share two large products."""
    a, b, c = QUINTIC
    gram = wide @ wide.mT
    if steps == 1:  # `a` stays out of the polynomial, where bf16 would round the small terms away
        return torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)

    def polynomial(gram: Tensor) -> Tensor:
        result = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        result.diagonal(dim1=1, dim2=2).add_(a)
        return result

    product = factor = polynomial(gram)
    for _ in range(steps - 1):
        gram = factor @ gram @ factor
        factor = polynomial(gram)
        product = factor @ product
    return product @ wide


def _uses_muon(shape: Sequence[int], options: Options) -> bool:
    return len(shape) >= 2 and options.get("use_muon") in (None, True)


def _iteration_dtype(param: Tensor, options: Options) -> torch.dtype:
    precision = options["ns_precision"]
    in_bf16 = precision == "bf16" or (precision == "auto" and param.is_cuda)
    return torch.bfloat16 if in_bf16 else state_dtype(param)
