"""Cross-entropy and its kin with their gradient, a chunk of tokens at a time, so that no logits are kept.

Where each rank along `tp` has some `parts` of the vocabulary, only a number for each token travels.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtrain.distributed.collectives import Parts
from shardtrain.losses.logits import IGNORED, Logits, Teacher
from shardtrain.ops.autocast import autocast_dtype, cast

ALIGNMENT = 64  # a GPU's quick kernels need the vocabulary to be a multiple of this


def chunk_loss(
    logits: Logits,
    targets_R: Tensor,
    grad_KR: Tensor | None = None,
    z_loss: float = 0.0,
    teacher: Teacher | None = None,
    padding: int = 0,
) -> tuple[Tensor, Tensor | None]:
    """Each token's K scores and, given their gradient, that of the head's output.

    The first score is the cross-entropy plus any z-loss. A second is the z-loss alone, for the log, or the
    divergence from a teacher. Of a split vocabulary, they are this rank's terms. The last `padding` columns
    are none of the vocabulary's.
    """
    logits_RV, parts, (scale, cap) = logits.computed(), logits.parts, logits.squash
    is_scored_R, targets_R = targets_R != IGNORED, own_targets(targets_R, parts)
    if grad_KR is not None and logits.weight_VD is None and not z_loss:
        # The backward pass of `cross_entropy_sum`: it needs no scores, and saves a pass over the logits.
        grad_RV = _less_targets_(logits_RV.softmax(-1), targets_R).mul_((grad_KR[0] * is_scored_R)[:, None])
        return grad_KR[:0], grad_RV
    slopes_RV = None if cap is None or grad_KR is None else cap - logits_RV.square() / cap
    if padding:
        logits_RV.masked_fill_(
            torch.arange(-logits_RV.shape[1], 0, device=targets_R.device) >= -padding, -torch.inf
        )
    largest_R = logits_RV.amax(-1) if z_loss else None
    normalised = log_softmax if grad_KR is None else softmax  # as the divergence and its gradient need
    softened_RV = None if teacher is None else normalised(logits_RV / teacher.temperature, parts)
    logits_RV = log_softmax(logits_RV, parts)
    scores = [F.nll_loss(logits_RV, targets_R, reduction="none")]
    if largest_R is not None:
        # What the softmax took off is log Z. Of a split vocabulary too, so nothing more has to travel.
        log_z_R = (largest_R - logits_RV.amax(-1)) * is_scored_R
        term_R = log_z_R.square() * z_loss / (parts.group.size if parts else 1)
        scores = [scores[0] + term_R, term_R]
    if teacher is not None and softened_RV is not None:
        taught_RV = normalised(teacher.softened(logits), parts)
        if grad_KR is None:
            divergence_R = F.kl_div(softened_RV, taught_RV, reduction="none", log_target=True).sum(-1)
            scores.append(divergence_R * is_scored_R)
    if grad_KR is None:
        return torch.stack(scores), None

    grad_RV, weights_KR1 = logits_RV.exp_(), (grad_KR * scale * is_scored_R)[..., None]
    if largest_R is not None:
        grad_RV.mul_(1 + 2 * z_loss * log_z_R[:, None])
    grad_RV = _less_targets_(grad_RV, targets_R).mul_(weights_KR1[0])
    if teacher is not None and softened_RV is not None:
        grad_RV.addcmul_(softened_RV.sub_(taught_RV), weights_KR1[1] / teacher.temperature)
    grad_RV = grad_RV if slopes_RV is None else grad_RV.mul_(slopes_RV)
    return torch.stack(scores), grad_RV.to(logits.hidden_ND.dtype)


def _less_targets_(probabilities_RV: Tensor, targets_R: Tensor) -> Tensor:
    """The cross-entropy's gradient by the logits."""
    targets_R1, width = targets_R[:, None], probabilities_RV.shape[1]
    if torch.compiler.is_compiling():  # this fuses with its neighbours, and a scatter does not
        return probabilities_RV - (torch.arange(width, device=targets_R.device) == targets_R1).float()
    return probabilities_RV.scatter_add_(1, targets_R1.clamp(min=0), -(targets_R1 != IGNORED).float())


def log_softmax(logits_RV: Tensor, parts: Parts | None) -> Tensor:
    """Over the whole vocabulary. Autograd does not see the other ranks' columns."""
    if parts is None:
        return logits_RV.log_softmax(-1)
    by_rank = parts.group.concatenate(logits_RV.logsumexp(-1)).view(parts.group.size, -1)
    return logits_RV - by_rank.logsumexp(0)[:, None]


def softmax(logits_RV: Tensor, parts: Parts | None) -> Tensor:
    return logits_RV.softmax(-1) if parts is None else log_softmax(logits_RV, parts).exp_()


def own_targets(targets: Tensor, parts: Parts | None) -> Tensor:
    """As columns of this rank's logits. One beyond the vocabulary stays with the last, and is an error."""
    if parts is None:
        return targets
    is_elsewhere = targets < parts.start
    if parts.group.index < parts.group.size - 1:
        is_elsewhere |= targets >= parts.start + parts.length
    return (targets - parts.start).masked_fill(is_elsewhere, IGNORED)


def sum_over_vocabulary_(terms: Tensor, parts: Parts | None) -> Tensor:
    return terms if parts is None else parts.group.sum_(terms)


class Sweep(NamedTuple):
    """A walk over the chunks."""

    targets_N: Tensor
    rows: int  # in a chunk
    is_summed: bool = False  # over the tokens, which then all count alike
    z_loss: float = 0.0
    teacher: Teacher | None = None
    kernel: Callable[..., Any] = chunk_loss  # it may be compiled

    def scores(self, logits: Logits) -> Tensor:
        """Those of `chunk_loss`, K × N, or K if they are summed."""
        dtype = logits.hidden_ND.dtype if logits.weight_VD is None else autocast_dtype(logits.weight_VD)
        if torch.is_grad_enabled():
            return _Chunked.apply(*logits[:3], logits[3:], dtype, self)
        return sum_over_vocabulary_(self.walk(logits, dtype)[0], logits.parts)

    def walk(
        self,
        logits: Logits,
        dtype: torch.dtype,
        grad: Tensor | None = None,
        wanted: Sequence[bool] = (False,) * 3,
    ) -> tuple[Tensor, list[Tensor | None]]:
        """This rank's terms of the scores and, given their `grad`, the `wanted` gradients of the inputs."""
        hidden_ND, padding = logits.hidden_ND.to(dtype), 0
        weight_VD, bias_V = (x if x is None else cast(x, dtype) for x in (logits.weight_VD, logits.bias_V))
        grad_KN = grad[:, None].expand(-1, len(hidden_ND)) if grad is not None and self.is_summed else grad
        is_aligned = self.is_summed and hidden_ND.is_cuda
        if is_aligned and weight_VD is not None and (padding := -len(weight_VD) % ALIGNMENT):
            weight_VD = F.pad(weight_VD, (0, 0, 0, padding))
            bias_V = None if bias_V is None else F.pad(bias_V, (0, padding))
        logits = Logits(hidden_ND, weight_VD, bias_V, logits.squash, logits.parts)
        grads, scores = _Gradients(logits, wanted), []
        for start in range(0, len(hidden_ND), self.rows):
            rows = slice(start, start + self.rows)
            teacher = self.teacher and self.teacher._replace(logits=self.teacher.logits.of_rows(rows))
            chunk = logits.of_rows(rows), self.targets_N[rows], None if grad_KN is None else grad_KN[:, rows]
            scores_KR, grad_RV = self.kernel(*chunk, self.z_loss, teacher, padding)
            scores.append(scores_KR)
            grads.add(rows, grad_RV)
            del grad_RV  # before the next chunk is made
        scores_KN = torch.cat(scores, 1)
        unpadded = (x if x is None else x[: len(x) - padding] for x in (grads.weight, grads.bias))
        return scores_KN.sum(1) if self.is_summed else scores_KN, [grads.hidden, *unpadded]


class _Gradients:
    """Of the hidden states, the weight and the bias, where they are `wanted`. Chunks are summed in fp32."""

    def __init__(self, logits: Logits, wanted: Sequence[bool]) -> None:
        self._hidden_ND, self._weight_VD = logits.hidden_ND, logits.weight_VD
        self.hidden = torch.empty_like(logits.hidden_ND) if wanted[0] else None
        self.weight, self.bias = (
            torch.zeros_like(x, dtype=torch.float32) if x is not None and is_wanted else None
            for x, is_wanted in ((logits.weight_VD, wanted[1]), (logits.bias_V, wanted[2]))
        )

    def add(self, rows: slice, grad_RV: Tensor) -> None:
        """Takes the gradient of the head's output in these rows."""
        if self.hidden is not None and self._weight_VD is not None:
            torch.mm(grad_RV, self._weight_VD, out=self.hidden[rows])
        elif self.hidden is not None:
            self.hidden[rows] = grad_RV
        if self.weight is not None and self._hidden_ND.dtype == torch.float32:
            self.weight.addmm_(grad_RV.T, self._hidden_ND[rows])
        elif self.weight is not None:
            self.weight += grad_RV.T @ self._hidden_ND[rows]
        if self.bias is not None:
            self.bias += grad_RV.sum(0, dtype=torch.float32)


class _Chunked(torch.autograd.Function):
    """Of a head's summed loss, it works the gradients out while each chunk is at hand.

    Otherwise `backward` computes the logits again, once it knows how much each token counts. So it does in
    fp16, where gradients must be scaled before they are rounded.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Any, bias: Any, others: Any, dtype: torch.dtype, sweep: Sweep
    ) -> Tensor:
        logits = Logits(hidden, weight, bias, *others)
        if sweep.is_summed and weight is not None and dtype != torch.float16:
            ones = hidden.new_ones(1, dtype=torch.float32)
            (scores, grads), ctx.again = sweep.walk(logits, dtype, ones, ctx.needs_input_grad), None
            ctx.save_for_backward(*grads)
        else:
            logits = logits._replace(hidden_ND=hidden.to(dtype))
            scores, ctx.again = sweep.walk(logits, dtype)[0], (others, sweep)
            ctx.save_for_backward(*logits[:3])
        return sum_over_vocabulary_(scores, logits.parts)

    @staticmethod
    def backward(ctx: Any, *grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, again = ctx.saved_tensors, ctx.again
        del ctx.again  # autograd would not free a teacher's weights
        if again is None:
            # In place, to spare a copy of the head. A 16-bit product would round the factor first.
            grads = [x if x is None else x.float().mul_(grad[0][0]) for x in saved]
        else:
            grads = again[1].walk(Logits(*saved, *again[0]), saved[0].dtype, grad[0], ctx.needs_input_grad)[1]
        return *grads, None, None, None
