"""Each token's cross-entropy, and its divergence from a teacher, without the logits ever being whole.

How much a token counts may depend on the scores of the others, as in DPO. So, unlike `head_loss`, this learns
the gradient only in the backward pass, and computes each chunk's logits again there.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtrain.distributed.collectives import Parts
from shardtrain.errors import UserError
from shardtrain.losses.cross_entropy import IGNORED
from shardtrain.losses.deferred_head import DeferredLogits
from shardtrain.losses.head_loss import FEW_LOGITS, HeadGradients, Squash, chunk_rows
from shardtrain.losses.split_vocabulary import log_softmax, own_targets, softmax, sum_over_vocabulary_
from shardtrain.ops.autocast import autocast_dtype, cast

Result = TypeVar("Result")
ALL = slice(None)


class Logits(NamedTuple):
    """`squash(linear(hidden, weight, bias))`, not yet computed. With no weight, `hidden` is the logits."""

    hidden_ND: Tensor
    weight_VD: Tensor | None = None
    bias_V: Tensor | None = None
    squash: Squash = Squash()
    parts: Parts | None = None  # if the weight is this rank's part of the vocabulary

    @property
    def vocabulary(self) -> int:
        if self.parts:
            return sum(self.parts.sizes)
        return self.hidden_ND.shape[1] if self.weight_VD is None else len(self.weight_VD)

    def rows(self, rows: slice = ALL) -> Tensor:
        if self.weight_VD is None:
            return self.hidden_ND[rows].float()
        return self.squash(F.linear(self.hidden_ND[rows], self.weight_VD, self.bias_V).float())

    def in_compute_dtype(self, copy: bool = False) -> "Logits":
        """Cast once, as autocast would for every chunk. A `copy` outlives the gathered weights."""
        if self.weight_VD is None:
            return self
        dtype = autocast_dtype(self.weight_VD)
        bias_V = None if self.bias_V is None else self.bias_V.to(dtype, copy=copy)
        weight_VD = self.weight_VD.to(dtype, copy=True) if copy else cast(self.weight_VD, dtype)
        return self._replace(hidden_ND=self.hidden_ND.to(dtype), weight_VD=weight_VD, bias_V=bias_V)


class Teacher(NamedTuple):
    logits: Logits
    temperature: float

    def softened(self, rows: slice, student: Logits) -> Tensor:
        """Its logits in a student's columns. Where the vocabularies differ, the rest is padding."""
        logits_RV, parts = self.logits.rows(rows) / self.temperature, self.logits.parts
        if parts and parts == student.parts:
            return logits_RV
        logits_RV = (parts.whole(logits_RV) if parts else logits_RV)[:, : student.vocabulary]
        if missing := student.vocabulary - logits_RV.shape[1]:
            logits_RV = F.pad(logits_RV, (0, missing), value=torch.finfo(torch.float32).min)
        return student.parts.own(logits_RV) if student.parts else logits_RV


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

            def score(hidden: Tensor, weight: Tensor, bias: Tensor | None, *others: Any) -> Result:
                return use(Logits(hidden, weight, bias, squash, parts=others[-1]), wanted)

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
    if logits.parts and not len(targets_N):
        logits = Logits(logits.parts.whole(logits.rows()))
    if logits.weight_VD is None or (len(targets_N) * logits.vocabulary <= FEW_LOGITS and not logits.parts):
        return _scores(logits, targets_N, teacher, ALL)
    return _ChunkedScores.apply(*logits, targets_N, teacher)


def _scores(logits: Logits, targets_N: Tensor, teacher: Teacher | None, rows: slice) -> Tensor:
    """With a split vocabulary, this rank's terms of them."""
    logits_RV, targets_R, parts = logits.rows(rows), targets_N[rows], logits.parts
    entropy_R = F.nll_loss(log_softmax(logits_RV, parts), own_targets(targets_R, parts), reduction="none")
    if teacher is None:
        return torch.stack([entropy_R])
    own_RV = log_softmax(logits_RV / teacher.temperature, parts)
    taught_RV = log_softmax(teacher.softened(rows, logits), parts)
    divergence_R = F.kl_div(own_RV, taught_RV, reduction="none", log_target=True).sum(-1)
    return torch.stack([entropy_R, divergence_R * (targets_R != IGNORED)])


def _gradient(
    logits: Logits, targets_N: Tensor, teacher: Teacher | None, rows: slice, grads: Tensor
) -> Tensor:
    """Of the head's output, given those of `_scores`."""
    logits_RV, targets_R1, (scale, cap) = logits.rows(rows), targets_N[rows, None], logits.squash
    weights = grads[:, rows, None] * (targets_R1 != IGNORED) * scale
    grad_RV, own_R1 = softmax(logits_RV, logits.parts).mul_(weights[0]), own_targets(targets_R1, logits.parts)
    grad_RV.scatter_add_(1, own_R1.clamp(min=0), -weights[0] * (own_R1 != IGNORED))
    if teacher is not None:
        gap_RV = softmax(logits_RV / teacher.temperature, logits.parts)
        gap_RV -= softmax(teacher.softened(rows, logits), logits.parts)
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
        parts: Parts | None,
        targets: Tensor,
        teacher: Teacher | None,
    ) -> Tensor:
        logits = Logits(hidden, weight, bias, squash, parts).in_compute_dtype()
        ctx.save_for_backward(logits.hidden_ND, weight, bias, targets)
        ctx.squash, ctx.parts, ctx.teacher = squash, parts, teacher
        scores = [_scores(logits, targets, teacher, rows) for rows in _chunks(logits, teacher)]
        return sum_over_vocabulary_(torch.cat(scores, 1), parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden_ND, weight_VD, bias_V, targets_N = ctx.saved_tensors
        dtype, teacher = hidden_ND.dtype, ctx.teacher
        del ctx.teacher  # autograd frees only the tensors that it was given to save
        weight_VD = cast(weight_VD, dtype)
        logits = Logits(
            hidden_ND, weight_VD, None if bias_V is None else bias_V.to(dtype), ctx.squash, ctx.parts
        )
        head = HeadGradients(hidden_ND, weight_VD, ctx.needs_input_grad)
        for rows in _chunks(logits, teacher):
            head.add(rows, _gradient(logits, targets_N, teacher, rows, grads[0]))
        return head.hidden, head.weight, head.bias, None, None, None, None


def _chunks(logits: Logits, teacher: Teacher | None) -> Iterator[slice]:
    tokens = len(logits.hidden_ND)
    rows = chunk_rows(tokens, logits.vocabulary) // (2 if teacher else 1)  # it doubles what a chunk holds
    return (slice(start, start + rows) for start in range(0, tokens, rows))
