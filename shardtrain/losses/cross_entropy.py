"""Summed cross-entropy in fp32, over logits that exist already."""

import torch.nn.functional as F
from torch import Tensor

from shardtrain.losses.chunks import Sweep
from shardtrain.losses.logits import IGNORED, Logits

LOGITS_IN_A_CHUNK = {"cpu": 2**21, "cuda": 2**26}  # to stay in the cache; to keep the GPU busy

Totals = tuple[Tensor, Tensor]  # the cross-entropy plus the z-loss; and, for the log, the z-loss alone


def loss_of_logits(logits: Tensor, targets: Tensor, z_loss: float) -> Totals:
    """The z-loss of a target is `z_loss` times the square of its logits' log-sum-exp, as in PaLM."""
    if not z_loss or not targets.numel():
        entropy = cross_entropy_sum(logits, targets)
        return entropy, entropy.new_zeros(())
    sweep = Sweep(targets.flatten(), _chunk_rows(logits), is_summed=True, z_loss=z_loss)
    total, term = sweep.scores(Logits(logits.flatten(0, -2)))
    return total, term.detach()


def _chunk_rows(logits: Tensor) -> int:
    return max(1, LOGITS_IN_A_CHUNK[logits.device.type] // logits.shape[-1])


def cross_entropy_sum(logits: Tensor, targets: Tensor) -> Tensor:
    """It never holds a large fp32 copy of the logits."""
    logits_NV, targets_N, rows = logits.flatten(0, -2), targets.flatten(), _chunk_rows(logits)
    if len(logits_NV) <= rows:
        return F.cross_entropy(logits_NV.float(), targets_N, ignore_index=IGNORED, reduction="sum")
    return Sweep(targets_N, rows, is_summed=True).scores(Logits(logits_NV))[0]
