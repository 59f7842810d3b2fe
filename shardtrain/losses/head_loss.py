"""A linear head and its cross-entropy, a chunk of tokens at a time, so that the logits never exist whole."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtrain.distributed.collectives import Parts
from shardtrain.losses.cross_entropy import IGNORED, Totals, loss_of_logits
from shardtrain.losses.split_vocabulary import log_softmax, own_targets, sum_over_vocabulary_
from shardtrain.ops.autocast import autocast_dtype, cast

FEW_LOGITS = 2**21  # so few are quicker in one piece
MOST_LOGITS = 2**28  # in a chunk
CHUNKS = 8  # each one reads and writes the head's whole gradient, so there are no more than need be
ALIGNMENT = 64  # a GPU's quick kernels need the vocabulary to be a multiple of this


class Squash(NamedTuple):
    """What a model does to its head's output: `z * scale`, or with a soft cap, `tanh(z * scale) * cap`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        scaled = logits if self.scale == 1 else logits * self.scale
        return scaled if self.cap is None else scaled.tanh() * self.cap


def chunk_loss(
    hidden_RD: Tensor,
    weight_VD: Tensor,
    bias_V: Tensor | None,
    targets_R: Tensor,
    vocabulary: int,
    squash: Squash,
    grad_total: Tensor | None,
    parts: Parts | None = None,
    z_loss: float = 0.0,
) -> tuple[Tensor, Tensor | None]:
    """A chunk's cross-entropy and z-loss and, given the gradient of their sum, that of the head's output."""
    logits_RV = squash(F.linear(hidden_RD, weight_VD, bias_V).float())
    slopes_RV = None
    if squash.cap is not None and grad_total is not None:
        slopes_RV = squash.cap - logits_RV.square() / squash.cap
    if vocabulary < len(weight_VD):
        logits_RV.masked_fill_(
            torch.arange(len(weight_VD), device=targets_R.device) >= vocabulary, -torch.inf
        )
    is_scored_R1 = targets_R[:, None] != IGNORED
    largest_R1 = logits_RV.amax(-1, keepdim=True) if z_loss else None
    logits_RV, targets_R = log_softmax(logits_RV, parts), own_targets(targets_R, parts)
    entropy = F.nll_loss(logits_RV, targets_R, reduction="sum")
    totals = F.pad(entropy[None], (0, 1))
    if largest_R1 is not None:
        # What the softmax took off is log Z. Of a split vocabulary too, so nothing more has to travel.
        log_z_R1 = (largest_R1 - logits_RV.amax(-1, keepdim=True)) * is_scored_R1
        totals = torch.stack([entropy, log_z_R1.square().sum() * z_loss / (parts.group.size if parts else 1)])
    if grad_total is None:
        return totals, None

    grad_RV, targets_R1 = logits_RV.exp_(), targets_R[:, None]
    if largest_R1 is not None:
        grad_RV.mul_(1 + 2 * z_loss * log_z_R1)
    if torch.compiler.is_compiling():  # this fuses with its neighbours, and a scatter does not
        grad_RV = grad_RV - (torch.arange(len(weight_VD), device=targets_R.device) == targets_R1).float()
    else:
        grad_RV.scatter_add_(1, targets_R1.clamp(min=0), -(targets_R1 != IGNORED).float())
    grad_RV.mul_(is_scored_R1 * (grad_total * squash.scale))
    return totals, (grad_RV if slopes_RV is None else grad_RV.mul_(slopes_RV)).to(hidden_RD.dtype)


def head_loss(
    hidden_ND: Tensor,
    weight_VD: Tensor,
    bias_V: Tensor | None,
    targets_N: Tensor,
    squash: Squash,
    kernel: Callable[..., Any] = chunk_loss,
    parts: Parts | None = None,
    z_loss: float = 0.0,
) -> Totals:
    """Of the logits `squash(linear(hidden, weight, bias))`. `kernel` may be compiled.

    With `parts`, the weight is this rank's part of the vocabulary.
    """
    if len(hidden_ND) * len(weight_VD) <= (0 if parts else FEW_LOGITS):
        logits_NV = squash(F.linear(hidden_ND, weight_VD, bias_V).float())
        return loss_of_logits(logits_NV, targets_N, z_loss)
    sweep = _Sweep(targets_N, squash, autocast_dtype(weight_VD), kernel, parts, z_loss)
    if not torch.is_grad_enabled():
        return sweep((hidden_ND, weight_VD, bias_V), (False, False, False), None)[0]
    return _HeadLoss.apply(hidden_ND, weight_VD, bias_V, sweep)


class HeadGradients:
    """Of a linear head's input, weight and bias, where they are `wanted`. Chunks are summed in fp32."""

    def __init__(self, hidden_ND: Tensor, weight_VD: Tensor, wanted: Sequence[bool]) -> None:
        self._hidden_ND, self._weight_VD = hidden_ND, weight_VD
        self.hidden = torch.empty_like(hidden_ND) if wanted[0] else None
        self.weight = weight_VD.new_zeros(weight_VD.shape, dtype=torch.float32) if wanted[1] else None
        self.bias = weight_VD.new_zeros(len(weight_VD), dtype=torch.float32) if wanted[2] else None

    def add(self, rows: slice, grad_RV: Tensor) -> None:
        """Takes the gradient of the head's output in these rows."""
        if self.hidden is not None:
            torch.mm(grad_RV, self._weight_VD, out=self.hidden[rows])
        if self.weight is not None and self._hidden_ND.dtype == torch.float32:
            self.weight.addmm_(grad_RV.T, self._hidden_ND[rows])
        elif self.weight is not None:
            self.weight += grad_RV.T @ self._hidden_ND[rows]
        if self.bias is not None:
            self.bias += grad_RV.sum(0, dtype=torch.float32)


class _Sweep(NamedTuple):
    """One walk over the chunks."""

    targets_N: Tensor
    squash: Squash
    dtype: torch.dtype
    kernel: Callable[..., Any]
    parts: Parts | None
    z_loss: float

    def __call__(
        self, inputs: tuple[Any, ...], wanted: tuple[bool, ...], grad_total: Tensor | None
    ) -> tuple[Totals, list[Tensor | None]]:
        """The totals, and the `wanted` gradients of the hidden states, the weight and the bias."""
        hidden_ND, weight_VD, bias_V = (None if x is None else cast(x, self.dtype) for x in inputs)
        assert hidden_ND is not None and weight_VD is not None
        vocabulary = len(weight_VD)
        if weight_VD.is_cuda and (padding := -vocabulary % ALIGNMENT):
            weight_VD = F.pad(weight_VD, (0, 0, 0, padding))
            bias_V = None if bias_V is None else F.pad(bias_V, (0, padding))
        size = chunk_rows(len(hidden_ND), max(self.parts.sizes) if self.parts else vocabulary)
        grads, totals = HeadGradients(hidden_ND, weight_VD, wanted), []
        for start in range(0, len(hidden_ND), size):
            rows = slice(start, start + size)
            chunk = hidden_ND[rows], weight_VD, bias_V, self.targets_N[rows]
            total, grad_RV = self.kernel(*chunk, vocabulary, self.squash, grad_total, self.parts, self.z_loss)
            totals.append(total)
            grads.add(rows, grad_RV)
            del grad_RV  # before the next chunk is made
        unpadded = (None if grad is None else grad[:vocabulary] for grad in (grads.weight, grads.bias))
        entropy, z_loss = sum_over_vocabulary_(torch.stack(totals).sum(0), self.parts)
        return (entropy + z_loss, z_loss.clone()), [grads.hidden, *unpadded]


class _HeadLoss(torch.autograd.Function):
    """Works the gradients out while each chunk is at hand, which saves computing the logits again.

    Not in fp16: there they must be scaled before they are rounded, and the scale comes with `backward`.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, sweep: _Sweep) -> Totals:
        inputs, ctx.sweep = (hidden, weight, bias), sweep
        if sweep.dtype == torch.float16:
            totals, _ = sweep(inputs, (False, False, False), None)
            ctx.save_for_backward(*inputs)
        else:
            totals, grads = sweep(inputs, ctx.needs_input_grad, hidden.new_ones((), dtype=torch.float32))
            ctx.save_for_backward(*grads)
        ctx.mark_non_differentiable(totals[1])
        return totals

    @staticmethod
    def backward(ctx: Any, *grad_total: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.sweep.dtype == torch.float16:
            return *ctx.sweep(ctx.saved_tensors, ctx.needs_input_grad, grad_total[0])[1], None
        # In place, to spare a copy of the head. A second backward pass would be refused, and not be wrong.
        return *(None if grad is None else _scaled(grad, grad_total[0]) for grad in ctx.saved_tensors), None


def _scaled(grad: Tensor, factor: Tensor) -> Tensor:
    return grad.float().mul_(factor)  # a 16-bit product would round the factor first


def chunk_rows(tokens: int, vocabulary: int) -> int:
    logits = min(max(tokens * vocabulary // CHUNKS, FEW_LOGITS), MOST_LOGITS)
    return -(-max(1, logits // vocabulary) // 8) * 8
