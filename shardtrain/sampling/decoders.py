"""Running a language model a token at a time, over rows that continue some prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from shardtrain.data.formats.chat.samples import PlacedImage
from shardtrain.data.formats.chat.vision import Vision
from shardtrain.errors import UserError
from shardtrain.hf import decoding, traits
from shardtrain.models.gpt import GPT
from shardtrain.ops.key_values import KeyValues


@dataclass(frozen=True, eq=False)
class Prefix:
    """What some rows continue. It is read once for all requests that have this very object."""

    ids: Sequence[int]
    images: Sequence[PlacedImage] = ()


class Decoder(Protocol):
    def start(self, prefixes: Sequence[Prefix], prefix_of_rows: Sequence[int], tokens: int) -> Tensor:
        """Each row's first logits. At most so many `tokens` will follow."""

    def expect(self, tokens: int) -> None:
        """Before so many calls of `advance`, which must not wait for the device."""

    def advance(self, tokens_B: Tensor) -> Tensor:
        """The logits that follow these tokens."""

    def keep(self, rows: Sequence[int]) -> None:
        """Go on with only these rows, in this order."""


def open_decoder(model: Any, device: torch.device, vision: Vision | None = None) -> Decoder:
    is_cached = type(model) is GPT or decoding.takes_a_cache(model)
    if vision and not is_cached:
        raise UserError("model: to reply to images, it must run transformers' own code, with a cache.")
    return _Cached(model, device, vision) if is_cached else _Uncached(model, device)


def takes_ragged_prefixes(model: Any) -> bool:
    return not decoding.takes_a_cache(model) or decoding.takes_positions(model)


def row_elements(model: Any, prefix: int, tokens: int) -> int:
    """About how many numbers a row holds at its peak: its cache, its prefix's first pass, and its logits."""
    embedding = getattr(model, "get_input_embeddings", lambda: None)()
    vocabulary, width = getattr(embedding, "num_embeddings", 2**16), getattr(embedding, "embedding_dim", 1024)
    if type(model) is GPT:
        cached = 2 * len(model.blocks) * width
    elif decoding.takes_a_cache(model):
        cached = decoding.cached_elements(traits.text_config(model))
    else:
        cached = vocabulary + 16 * width
    return (prefix + tokens) * cached + prefix * (16 * width + prefix) + 10 * vocabulary


class _Cached:
    def __init__(self, model: Any, device: torch.device, vision: Vision | None) -> None:
        self._model, self._device, self._vision = model, device, vision

    def start(self, prefixes: Sequence[Prefix], prefix_of_rows: Sequence[int], tokens: int) -> Tensor:
        width, device = max(len(prefix.ids) for prefix in prefixes), self._device
        lengths_P = torch.tensor([len(prefix.ids) for prefix in prefixes], device=device)
        ids_PT = torch.tensor([[0] * (width - len(p.ids)) + list(p.ids) for p in prefixes])
        positions_PT = torch.arange(-width, 0, device=device) + lengths_P[:, None]
        self._past = KeyValues(positions_PT >= 0)
        kind = _GptCalls if type(self._model) is GPT else decoding.CachedCalls
        self._calls = kind(self._model, self._past)
        inputs: dict[str, Tensor] = {}
        if vision := self._vision:
            self._reserved = torch.tensor(list(vision.processor.reserved), device=device)
            images = [[image.moved(width - len(p.ids)) for image in p.images] for p in prefixes]
            ids_PT = vision.without_strays(ids_PT, images)
            if any(images):
                inputs = {name: value.to(device) for name, value in vision.inputs(ids_PT, images).items()}
        logits_PV = self._calls(ids_PT.to(device), positions_PT.clamp(min=0), self._past.mask_BT, inputs)

        rows_B = torch.tensor(prefix_of_rows, device=device)
        self._past.spread(rows_B, tokens)
        self._calls.select(rows_B)
        self._positions_B1 = positions_PT[rows_B, -1:]
        return logits_PV[rows_B]

    def expect(self, tokens: int) -> None:
        if self._calls.writes_in_place:
            self._past.reveal(tokens)

    def advance(self, tokens_B: Tensor) -> Tensor:
        if not self._calls.writes_in_place:  # its mask must be as wide as its cache
            self._past.reveal(1)
        self._past.advance()
        if self._vision:  # as the training pass reads such a token
            tokens_B = tokens_B.masked_fill(
                (tokens_B[:, None] == self._reserved).any(1), self._vision.padding
            )
        return self._calls(tokens_B[:, None], self._positions_B1.add_(1), self._past.mask_BT, {})

    def keep(self, rows: Sequence[int]) -> None:
        rows_B = torch.tensor(rows, device=self._device)
        self._past.keep(rows)
        self._calls.select(rows_B)
        self._positions_B1 = self._positions_B1[rows_B]


class _GptCalls:
    """As `CachedCalls`, for the built-in model."""

    writes_in_place = True

    def __init__(self, model: GPT, past: KeyValues) -> None:
        self._model, self._past = model, past

    def __call__(self, ids_BT: Tensor, positions_BT: Tensor, mask_BT: Tensor, _inputs: Any) -> Tensor:
        mask, layers = mask_BT[:, None, None, :], count()
        if (length := ids_BT.shape[1]) > 1:  # padding sees itself, so that no row of the mask is empty
            itself = torch.eye(length, dtype=torch.bool, device=ids_BT.device)
            mask = (mask | itself).tril()

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = self._past.write(next(layers), key, value)
            return F.scaled_dot_product_attention(query, keys, values, mask).transpose(1, 2)

        with self._model.head.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:]):
            return self._model(ids_BT, positions_BT, split_attention=attend)[:, -1]

    def select(self, rows_B: Tensor) -> None:
        pass


class _Uncached:
    """For any causal model: it reads the whole of each row again, with the padding after it."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._device = model, device

    def start(self, prefixes: Sequence[Prefix], prefix_of_rows: Sequence[int], tokens: int) -> Tensor:
        rows = [list(prefixes[index].ids) for index in prefix_of_rows]
        self._lengths = list(map(len, rows))
        width = max(self._lengths) + tokens
        self._ids_BT = torch.tensor([ids + [0] * (width - len(ids)) for ids in rows], device=self._device)
        self._last_B = torch.tensor(self._lengths, device=self._device) - 1
        return self._logits()

    def expect(self, tokens: int) -> None:
        pass

    def advance(self, tokens_B: Tensor) -> Tensor:
        self._lengths = [length + 1 for length in self._lengths]
        self._ids_BT.scatter_(1, self._last_B.add_(1)[:, None], tokens_B[:, None])
        return self._logits()

    def keep(self, rows: Sequence[int]) -> None:
        self._lengths = [self._lengths[row] for row in rows]
        self._ids_BT, self._last_B = self._ids_BT[list(rows)], self._last_B[list(rows)]

    def _logits(self) -> Tensor:
        output = self._model(self._ids_BT[:, : max(self._lengths)], **traits.without_cache(self._model))
        logits_BTV = output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)
        return logits_BTV[torch.arange(len(self._last_B), device=self._device), self._last_B]
