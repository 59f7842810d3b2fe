"""A linear head and its cross-entropy, a chunk of tokens at a time, so that the logits never exist whole."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardtrain.losses.chunks import Sweep, chunk_loss
from shardtrain.losses.cross_entropy import Totals, loss_of_logits
from shardtrain.losses.logits import Logits

FEW_LOGITS = 2**21  # so few are quicker in one piece
MOST_LOGITS = 2**28  # in a chunk
CHUNKS = 8  # each one reads and writes the head's whole gradient, so there are no more than need be


def head_loss(
    logits: Logits, targets_N: Tensor, z_loss: float = 0.0, kernel: Callable[..., Any] = chunk_loss
) -> Totals:
    """`kernel` may be compiled."""
    tokens, parts = len(targets_N), logits.parts
    if tokens * logits.vocabulary <= (0 if parts else FEW_LOGITS):
        return loss_of_logits(logits.computed(), targets_N, z_loss)
    rows = chunk_rows(tokens, max(parts.sizes) if parts else logits.vocabulary)
    totals = Sweep(targets_N, rows, is_summed=True, z_loss=z_loss, kernel=kernel).scores(logits)
    return totals[0], totals[1].detach() if z_loss else totals.new_zeros(())


def chunk_rows(tokens: int, vocabulary: int) -> int:
    logits = min(max(tokens * vocabulary // CHUNKS, FEW_LOGITS), MOST_LOGITS)
    return -(-max(1, logits // vocabulary) // 8) * 8
