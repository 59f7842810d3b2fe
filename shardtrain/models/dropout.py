"""Dropout whose masks belong to the sample, whatever pass it is in and however far it is padded.

An element is kept if the top bits of a 32-bit product are large enough. The factors are random and odd: one
for the sample, one for the call, and one for each of the element's other indices. None depends on a size.
The call's factor comes from torch's generator, so recomputation restores it as it does any other draw.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shardtrain.errors import UserError
from shardtrain.transforms import patched

_AXES, _RUN = 8, 2**14  # a longer axis takes one factor for its run of indices, and one for its place in that
LONGEST_KEPT = 256  # keys; over more, a GPU recomputes the attention weights, as a fused kernel would

_fused_attention = F.scaled_dot_product_attention
_USUAL = F.dropout, F.dropout2d, _fused_attention


@contextmanager
def _functional(dropout: object, dropout2d: object, attention: object) -> Iterator[None]:
    """A torch function mode would cost time at every operation, and be off while blocks are recomputed."""
    with (
        patched(F, "dropout", dropout),
        patched(F, "dropout2d", dropout2d),
        patched(F, "scaled_dot_product_attention", attention),
    ):
        yield


def usual_dropout() -> AbstractContextManager[None]:
    """Inside a pass, for work on other rows than its own."""
    return _functional(*_USUAL)


class RowsAreNotSamples(UserError):
    def __init__(self, shape: torch.Size) -> None:
        super().__init__(
            f"model: it applies dropout to a tensor of {list(shape)}, whose rows are not its samples. "
            "Set batch.micro_batch_size, and batch.dropout_per: micro_batch."
        )


class SampleDropout:
    """Stands in for `torch.nn.functional`'s dropout, and for that of its attention."""

    def __init__(self, device: torch.device, generator: torch.Generator | None = None) -> None:
        self._device, self._generator = device, generator
        factors = torch.randint(2**31, (_AXES, 2, _RUN), generator=torch.Generator().manual_seed(0))
        factors[:, 1, 0] = 0  # so that a short axis can do without the factor for its run
        self._factors = (2 * factors + 1).int().to(device)
        self._keys: list[Tensor] = []

    @contextmanager
    def applied(self, keys: Sequence[Sequence[int]]) -> Iterator[None]:
        """Around a forward and backward pass. For each call of the model, `keys` has one for each row."""
        on_gpu = self._device.type == "cuda"
        self._keys = [
            torch.tensor([key % 2**32 - 2**31 | 1 for key in rows], dtype=torch.int32, pin_memory=on_gpu).to(
                self._device, non_blocking=True
            )
            for rows in keys
        ]
        with _functional(self.dropout, self.dropout2d, self.attention):
            yield

    def dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return self._dropped(input, input.shape, p, inplace) if training and p else input

    def dropout2d(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        channels = torch.Size([*input.shape[:2], *[1] * (input.ndim - 2)])
        return self._dropped(input, channels, p, inplace) if training and p else input

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if not dropout_p:
            options = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
            return _fused_attention(query, key, value, attn_mask, **options)  # type: ignore[arg-type]
        if enable_gqa:
            key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
        if is_causal:
            attn_mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
        query = query * (query.shape[-1] ** -0.5 if scale is None else scale)
        is_long = query.is_cuda and key.shape[-2] > LONGEST_KEPT
        attend = partial(checkpoint, self._attend, use_reentrant=False) if is_long else self._attend
        return attend(query, key, value, attn_mask, dropout_p)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, p: float) -> Tensor:
        scores = query @ key.mT
        lowest = torch.finfo(scores.dtype).min / 2  # finite, or a row that sees nothing would be NaN
        if mask is not None:
            if mask.dtype == torch.bool:
                mask = scores.new_full(mask.shape, -torch.inf).masked_fill(mask, 0)
            scores = scores + mask.to(scores.dtype).clamp(min=lowest)
        mixed = self.dropout(scores.softmax(-1, scores.dtype), p) @ value
        return mixed if mask is None else mixed * (mask > -torch.inf).any(-1, keepdim=True)

    def _dropped(self, input: Tensor, shape: torch.Size, p: float, inplace: bool) -> Tensor:
        if not 0 <= p <= 1:
            raise ValueError(f"a dropout probability lies between 0 and 1, and this one is {p}")
        threshold, scale = min(int(p * 2**32), 2**32 - 1) - 2**31, 1 / (1 - p) if p < 1 else 0.0
        kept = (self._products(shape) >= threshold).expand_as(input)
        if inplace:
            return input.mul_(kept).mul_(scale)
        return torch.ops.aten.native_dropout_backward(input, kept, scale)  # the same, in one kernel

    def _products(self, shape: torch.Size) -> Tensor:
        keys = self._keys_for(shape)
        device = keys.device if self._generator is None else self._generator.device
        call = torch.randint(2**31 - 1, (), dtype=torch.int32, device=device, generator=self._generator)
        products = keys * (call | 1)
        # Heads or tokens may have been flattened into the first axis.
        for axis, size in enumerate([shape[0] // len(keys), *shape[1:]]):
            places, runs = self._factors[axis]
            if size > _RUN:
                places = (runs[: -(-size // _RUN), None] * places).flatten()
            products = products[..., None] * places[:size]
        return products.view(shape)

    def _keys_for(self, shape: torch.Size) -> Tensor:
        if 0 < len(shape) <= _AXES:
            for keys in self._keys:
                if len(keys) == shape[0] or (len(self._keys) == 1 and shape[0] % len(keys) == 0):
                    return keys
        raise RowsAreNotSamples(shape)
