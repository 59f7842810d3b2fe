"""Completing many prompts at once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardtrain.data.formats.chat.vision import Vision
from shardtrain.sampling.decoders import Prefix, open_decoder, row_elements, takes_ragged_prefixes
from shardtrain.sampling.draws import Sampling, draw
from shardtrain.sampling.peers import Peers

TOKENS_BETWEEN_LOOKS = {"cuda": 8, "cpu": 1}  # the host must wait for a GPU, to see which rows have ended
# Not cuDNN's, which takes a second to plan for each new length.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Listener = Callable[[int], bool]  # takes each new token, and says whether the text is over


class Request(NamedTuple):
    prefix: Prefix
    key: int  # of 63 bits. With a token's position, it decides that token's draw
    max_tokens: int
    listener: Listener | None = None


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)  # with the token that stopped it
    logprobs: list[float] = field(default_factory=list)
    entropy: float = 0.0  # summed over its tokens
    has_stopped: bool = False  # otherwise it was cut


class Sampler(Protocol):
    """All that rollouts need of a model. Both ways it is plain data, so a server could stand here."""

    def complete(
        self, requests: Sequence[Request], sampling: Sampling, vision: Vision | None = None
    ) -> list[Completion]: ...


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + spare


class ModelSampler:
    """Samples from a model in this process, which the caller has put in evaluation mode.

    `in_lockstep`: each pass is a collective, so every rank must make as many, and then `wait_for_peers`.
    """

    def __init__(
        self,
        model: Any,
        device: torch.device,
        dtype: torch.dtype,
        memory: int | None = None,
        peers: Peers = Peers(),  # noqa: B008 (it is frozen)
        in_lockstep: bool = False,
    ) -> None:
        self._model, self._device, self._peers, self._in_lockstep = model, device, peers, in_lockstep
        self._vision: Vision | None = None
        # Half, for what the estimate misses. A power of two, so that a rerun cuts the rows alike.
        memory = free_memory(device) if memory is None else memory
        self._elements = 2 ** max(0, memory.bit_length() - 2) // dtype.itemsize

    @torch.no_grad()
    def complete(
        self, requests: Sequence[Request], sampling: Sampling, vision: Vision | None = None
    ) -> list[Completion]:
        completions, self._vision = [Completion() for _ in requests], vision
        with sdpa_kernel(_KERNELS):
            for wave in self._waves(requests):
                self._decode([requests[row] for row in wave], [completions[row] for row in wave], sampling)
        return completions

    @torch.no_grad()
    def wait_for_peers(self) -> None:
        while self._in_lockstep and self._before_a_pass(is_wanted=False):
            with sdpa_kernel(_KERNELS):
                open_decoder(self._model, self._device).start([Prefix([0])], [0], 0)
            self._peers.tick()

    def _waves(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        """As many rows at a time as memory allows, with prompts of like length together."""
        wave: list[int] = []
        width = tokens = 0
        is_ragged, elements = takes_ragged_prefixes(self._model), cache(partial(row_elements, self._model))
        for row in sorted(range(len(requests)), key=lambda row: len(requests[row].prefix.ids)):
            length, tokens = len(requests[row].prefix.ids), max(tokens, requests[row].max_tokens)
            fits = (len(wave) + 1) * elements(length, tokens) <= self._elements
            if wave and not (fits and (is_ragged or length == width)):
                yield wave
                wave = []
            wave.append(row)
            width = length
        if wave:
            yield wave

    def _decode(self, requests: list[Request], completions: list[Completion], sampling: Sampling) -> None:
        device, decoder = self._device, open_decoder(self._model, self._device, self._vision)
        places = {prefix: index for index, prefix in enumerate(dict.fromkeys(r.prefix for r in requests))}
        keys_B, positions_B = torch.tensor([(r.key, len(r.prefix.ids)) for r in requests], device=device).T
        most = max(request.max_tokens for request in requests)
        self._before_a_pass(has_images=any(prefix.images for prefix in places))
        logits_BV = decoder.start(list(places), [places[request.prefix] for request in requests], most - 1)
        written, tokens_B = 0, None
        while True:
            # No row runs past its limit, beyond which the model may have no positions.
            span = min(request.max_tokens for request in requests) - written
            span = min(span, TOKENS_BETWEEN_LOOKS[device.type])
            decoder.expect(span - (tokens_B is None))
            draws = []
            for _ in range(span):
                if tokens_B is not None:
                    self._before_a_pass()
                    logits_BV = decoder.advance(tokens_B)
                tokens_B, *scores = draw(logits_BV, keys_B, positions_B, sampling)
                draws.append(torch.stack([tokens_B.float(), *scores], 1))
                positions_B = positions_B + 1
            written += span
            self._peers.tick()

            of_rows = zip(requests, completions, torch.stack(draws, 1).tolist(), strict=True)
            rows = _compacted([_extend(*row, sampling) for row in of_rows])
            if not rows:
                return
            if len(rows) < len(requests):
                assert tokens_B is not None
                decoder.keep(rows)
                rows_B = torch.tensor(rows, device=device)
                tokens_B, keys_B, positions_B = tokens_B[rows_B], keys_B[rows_B], positions_B[rows_B]
                requests, completions = [requests[row] for row in rows], [completions[row] for row in rows]

    def _before_a_pass(self, is_wanted: bool = True, has_images: bool = False) -> bool:
        """Returns whether any rank makes one. If one has images, all run the tower with it."""
        if not self._in_lockstep:
            return is_wanted
        while self._vision and self._peers.any(has_images):
            if has_images:
                return True
            with sdpa_kernel(_KERNELS):
                open_decoder(self._model, self._device, self._vision).start(
                    [Prefix(*self._vision.blank())], [0], 0
                )
        return self._peers.any(is_wanted)


def _extend(request: Request, completion: Completion, draws: list[list[float]], sampling: Sampling) -> bool:
    """Returns whether the row goes on."""
    for number, logprob, entropy in draws:
        completion.ids.append(token := int(number))
        completion.logprobs.append(logprob)
        completion.entropy += entropy
        if (request.listener and request.listener(token)) or token in sampling.stop_tokens:
            completion.has_stopped = True
            return False
    return len(completion.ids) < request.max_tokens


def _compacted(goes_on: list[bool]) -> list[int]:
    """The rows that go on. The last ones fill the gaps, so that the others need not move."""
    count = sum(goes_on)
    last = (row for row in range(count, len(goes_on)) if goes_on[row])
    return [row if goes_on[row] else next(last) for row in range(count)]
