"""Each token's cross-entropy, and its divergence from a teacher, without the logits ever being whole."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from shardtrain.errors import UserError
from shardtrain.losses.chunks import Sweep, chunk_loss
from shardtrain.losses.deferred_head import DeferredLogits
from shardtrain.losses.head_loss import FEW_LOGITS, chunk_rows
from shardtrain.losses.logits import Logits, Teacher

Result = TypeVar("Result")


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
            return logits.use(scored, lambda own: use(own, wanted))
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
        logits = Logits(logits.parts.whole(logits.computed()))
    if logits.weight_VD is None or (len(targets_N) * logits.vocabulary <= FEW_LOGITS and not logits.parts):
        return chunk_loss(logits, targets_N, teacher=teacher)[0]
    rows = chunk_rows(len(targets_N), logits.vocabulary) // (2 if teacher else 1)  # it doubles a chunk
    return Sweep(targets_N, rows, teacher=teacher).scores(logits)
