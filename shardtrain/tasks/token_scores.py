"""Each token's cross-entropy, and its divergence from a teacher, without the logits ever being whole.

How much a token counts may depend on the scores of the others, as in DPO. So, unlike `head_loss`, this learns
the gradient only in the backward pass, and computes each chunk's logits again there.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtrain.errors import UserError
from shardtrain.tasks.cross_entropy import IGNORED
from shardtrain.tasks.deferred_head import DeferredLogits
from shardtrain.tasks.head_loss import FEW_LOGITS, Squash, chunk_rows

Result = TypeVar("Result")
ALL = slice(None)


class Logits(NamedTuple):
    """`squash(linear(hidden, weight, bias))`, not yet computed. With no weight, `hidden` is the logits."""

    hidden_ND: Tensor
    weight_VD: Tensor | None = None
    bias_V: Tensor | None = None
    squash: Squash = Squash()

    @property
    def vocabulary(self) -> int:
        return self.hidden_ND.shape[1] if self.weight_VD is None else len(self.weight_VD)

    def rows(self, rows: slice = ALL) -> Tensor:
        if self.weight_VD is None:
            return self.hidden_ND[rows].float()
        return self.squash(F.linear(self.hidden_ND[rows], self.weight_VD, self.bias_V).float())

    def in_compute_dtype(self, copy: bool = False) -> "Logits":
        """Cast once, as autocast would for every chunk. A `copy` outlives the gathered weights."""
        if self.weight_VD is None:
            return self
        device = self.hidden_ND.device.type
        dtype = (
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.weight_VD.dtype
        )
        bias_V = None if self.bias_V is None else self.bias_V.to(dtype, copy=copy)
        return Logits(self.hidden_ND.to(dtype), self.weight_VD.to(dtype, copy=copy), bias_V, self.squash)


class Teacher(NamedTuple):
    logits: Logits
    temperature: float

    def softened(self, rows: slice, vocabulary: int) -> Tensor:
        """Its logits over a student's vocabulary. Where the two differ, the rest is padding."""
        logits_RV = self.logits.rows(rows)[:, :vocabulary] / self.temperature
        missing = vocabulary - logits_RV.shape[1]
        return F.pad(logits_RV, (0, missing), value=torch.finfo(torch.float32).min) if missing else logits_RV


def at_the_head(
    logits: Tensor | DeferredLogits,
    targets: Tensor,
    scored: Tensor | None,
    use: Callable[[Logits, Tensor], Result],
) -> Result:
    """Calls `use` with the `scored` positions' logits and targets, while the head's weights are gathered."""
    wanted = targets if scored is None else targets[scored]
    if isinstance(logits, DeferredLogits):
        if logits.is_pending and logits.hidden.shape[:-1].numel() == len(targets):

            def score(hidden: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Result:
                return use(Logits(hidden, weight, bias, squash), wanted)

            hidden, squash = logits.hidden.flatten(0, -2), logits.squash
            return logits.head(hidden if scored is None else hidden[scored], wanted, squash, score)
        logits = logits.real
    logits_NV = logits.flatten(0, -2)
    if len(logits_NV) not in (len(targets), len(wanted)):
        raise UserError(
            f"model: this task takes one row of logits for each of the {len(targets)} tokens of a batch, "
            f"and the logits are {list(logits.shape)}."
        )
    return use(Logits(logits_NV if len(logits_NV) == len(wanted) else logits_NV[scored]), wanted)


def token_scores(logits: Logits, targets_N: Tensor, teacher: Teacher | None = None) -> Tensor:
    """A row of cross-entropies in fp32 and, with a teacher, a row of KL divergences. 0 without a target."""
    if logits.weight_VD is None or len(targets_N) * logits.vocabulary <= FEW_LOGITS:
        return _scores(logits, targets_N, teacher, ALL)
    return _ChunkedScores.apply(*logits, targets_N, teacher)


def _scores(logits: Logits, targets_N: Tensor, teacher: Teacher | None, rows: slice) -> Tensor:
    logits_RV, targets_R = logits.rows(rows), targets_N[rows]
    entropy_R = F.cross_entropy(logits_RV, targets_R, reduction="none")
    if teacher is None:
        return entropy_R[None]
    own_RV = (logits_RV / teacher.temperature).log_softmax(-1)
    taught_RV = teacher.softened(rows, logits.vocabulary).log_softmax(-1)
    divergence_R = F.kl_div(own_RV, taught_RV, reduction="none", log_target=True).sum(-1)
    return torch.stack([entropy_R, divergence_R * (targets_R != IGNORED)])


def _gradient(
    logits: Logits, targets_N: Tensor, teacher: Teacher | None, rows: slice, grads: Tensor
) -> Tensor:
    """Of the head's output, given those of `_scores`."""
    logits_RV, targets_R1, (scale, cap) = logits.rows(rows), targets_N[rows, None], logits.squash
    weights = grads[:, rows, None] * (targets_R1 != IGNORED) * scale
    grad_RV = logits_RV.softmax(-1).mul_(weights[0]).scatter_add_(1, targets_R1.clamp(min=0), -weights[0])
    if teacher is not None:
        gap_RV = (logits_RV / teacher.temperature).softmax(-1)
        gap_RV -= teacher.softened(rows, logits.vocabulary).softmax(-1)
        grad_RV.addcmul_(gap_RV, weights[1] / teacher.temperature)
    if cap is not None:
        grad_RV *= cap - logits_RV.square_().div_(cap)
    return grad_RV.to(logits.hidden_ND.dtype)


class _ChunkedScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        squash: Squash,
        targets: Tensor,
        teacher: Teacher | None,
    ) -> Tensor:
        logits = Logits(hidden, weight, bias, squash).in_compute_dtype()
        ctx.save_for_backward(logits.hidden_ND, weight, bias, targets)
        ctx.squash, ctx.teacher = squash, teacher
        return torch.cat([_scores(logits, targets, teacher, rows) for rows in _chunks(logits, teacher)], 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden_ND, weight_VD, bias_V, targets_N = ctx.saved_tensors
        dtype, wanted, teacher = hidden_ND.dtype, ctx.needs_input_grad, ctx.teacher
        del ctx.teacher  # autograd frees only the tensors that it was given to save
        weight_VD = weight_VD.to(dtype)
        logits = Logits(hidden_ND, weight_VD, None if bias_V is None else bias_V.to(dtype), ctx.squash)
        grad_hidden = torch.empty_like(hidden_ND) if wanted[0] else None
        grad_weight = torch.zeros_like(weight_VD, dtype=torch.float32) if wanted[1] else None
        grad_bias = torch.zeros_like(bias_V, dtype=torch.float32) if wanted[2] else None
        for rows in _chunks(logits, teacher):
            grad_RV = _gradient(logits, targets_N, teacher, rows, grads[0])
            if grad_hidden is not None:
                torch.mm(grad_RV, weight_VD, out=grad_hidden[rows])
            if grad_weight is not None and dtype == torch.float32:
                grad_weight.addmm_(grad_RV.T, hidden_ND[rows])
            elif grad_weight is not None:
                grad_weight += grad_RV.T @ hidden_ND[rows]
            if grad_bias is not None:
                grad_bias += grad_RV.sum(0, dtype=torch.float32)
            del grad_RV  # before the next chunk is made
        return grad_hidden, grad_weight, grad_bias, None, None, None


def _chunks(logits: Logits, teacher: Teacher | None) -> Iterator[slice]:
    tokens = len(logits.hidden_ND)
    rows = chunk_rows(tokens, logits.vocabulary) // (2 if teacher else 1)  # it doubles what a chunk holds
    return (slice(start, start + rows) for start in range(0, tokens, rows))
