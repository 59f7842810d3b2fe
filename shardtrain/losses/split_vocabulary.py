"""Logits of which each rank along `tp` has some columns. Only a number for each token travels."""

from torch import Tensor

from shardtrain.distributed.collectives import Parts
from shardtrain.losses.logits import IGNORED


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
