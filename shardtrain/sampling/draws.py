"""Drawing tokens by the Gumbel-max trick, with noise that is a hash of a row's key and position.

So a draw depends on no generator, no other row and no device. It is made in two rounds, a block of the
vocabulary and then a token in it, which takes noise for a few hundred entries in place of all. A single
uniform number would take less still, but rounding would then move every boundary of its cumulative sum.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 256
# SplitMix64's, as signed numbers.
_INCREMENT, _FIRST_FACTOR, _SECOND_FACTOR = (
    each - 2**64 for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
_STREAMS = 2**20  # at one position: one for each place in a block, and one for each block


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int = 0
    top_p: float = 1.0
    stop_tokens: frozenset[int] = frozenset()


class Draw(NamedTuple):
    tokens_B: Tensor
    logprobs_B: Tensor  # these two are of the whole distribution, before `top_k` and `top_p`
    entropies_B: Tensor


def draw(logits_BV: Tensor, keys_B: Tensor, positions_B: Tensor, sampling: Sampling) -> Draw:
    logprobs_BV = _log_probabilities(logits_BV, sampling)
    shares_BV = logprobs_BV.exp()
    entropies_B = -(shares_BV * logprobs_BV).nansum(1)
    if sampling.temperature:
        race = _Race(_likeliest(shares_BV, sampling), keys_B, positions_B)
        blocks_B = race.of_blocks().argmax(1)
        tokens_B = blocks_B * BLOCK + race.within(blocks_B).argmax(1)
        tokens_B = tokens_B.clamp(max=shares_BV.shape[1] - 1)  # logits that are not finite may win anywhere
    else:
        tokens_B = logits_BV.argmax(1)
    return Draw(tokens_B, logprobs_BV.gather(1, tokens_B[:, None])[:, 0], entropies_B)


def shortfalls(
    logits_BV: Tensor, keys_B: Tensor, positions_B: Tensor, sampling: Sampling, tokens_B: Tensor
) -> Tensor:
    """By how much, in nats, each of these tokens loses its draw. 0 for the one that `draw` gives."""
    race = _Race(_likeliest(_log_probabilities(logits_BV, sampling).exp(), sampling), keys_B, positions_B)
    rounds = (race.of_blocks(), tokens_B // BLOCK), (race.within(tokens_B // BLOCK), tokens_B % BLOCK)
    first, second = (scores.amax(1) - scores.gather(1, own[:, None])[:, 0] for scores, own in rounds)
    return first.maximum(second).nan_to_num(torch.inf, torch.inf)


class _Race:
    """Log-probabilities plus noise, of which the largest wins."""

    def __init__(self, shares_BV: Tensor, keys_B: Tensor, positions_B: Tensor) -> None:
        spare = -shares_BV.shape[1] % BLOCK
        self._shares_BNK = (F.pad(shares_BV, (0, spare)) if spare else shares_BV).unflatten(1, (-1, BLOCK))
        self._noise = _gumbel_noise(keys_B, positions_B, BLOCK + self._shares_BNK.shape[1])

    def of_blocks(self) -> Tensor:
        return self._shares_BNK.sum(2).log() + self._noise[:, BLOCK:]

    def within(self, blocks_B: Tensor) -> Tensor:
        shares_BK = self._shares_BNK.gather(1, blocks_B[:, None, None].expand(-1, 1, BLOCK))[:, 0]
        return shares_BK.log() + self._noise[:, :BLOCK]


def _log_probabilities(logits_BV: Tensor, sampling: Sampling) -> Tensor:
    logits_BV = logits_BV.float()
    if sampling.temperature not in (0, 1):  # less the largest, or a tiny temperature would overflow
        logits_BV = (logits_BV - logits_BV.amax(1, keepdim=True)) / max(sampling.temperature, 1e-30)
    return logits_BV.log_softmax(1)


def _likeliest(shares_BV: Tensor, sampling: Sampling) -> Tensor:
    """Zeros for the tokens that `top_k`, and then `top_p`, leave out."""
    if not sampling.top_k and sampling.top_p == 1:
        return shares_BV
    sorted_BK = shares_BV.topk(min(sampling.top_k or shares_BV.shape[1], shares_BV.shape[1])).values
    if sampling.top_p < 1:
        is_late_BK = sorted_BK.cumsum(1) - sorted_BK >= sampling.top_p * sorted_BK.sum(1, keepdim=True)
        sorted_BK = sorted_BK.masked_fill(is_late_BK, torch.inf)
    return shares_BV * (shares_BV >= sorted_BK.amin(1, keepdim=True))


def _gumbel_noise(keys_B: Tensor, positions_B: Tensor, count: int) -> Tensor:
    counters = positions_B[:, None] * _STREAMS + torch.arange(count, device=keys_B.device)
    bits = keys_B[:, None] + counters * _INCREMENT
    for shift, factor in ((30, _FIRST_FACTOR), (27, _SECOND_FACTOR)):
        bits = (bits ^ _shifted(bits, shift)) * factor
    uniform = (_shifted(bits, 64 - 23).float() + 0.5) / 2**23  # exact, and neither 0 nor 1
    return -(-uniform.log()).log()


def _shifted(bits: Tensor, shift: int) -> Tensor:
    """To the right, as if they had no sign."""
    return (bits >> shift) & (2 ** (64 - shift) - 1)
