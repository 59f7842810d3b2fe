"""Running an encoder's blocks on the real tokens alone.

Half of a batch of short texts is often padding. Between the embeddings and the head, the real tokens travel
as one row. Only attention and dropout see the padded shape, so every random draw is that of the padded pass.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from shardtrain.extras import require
from shardtrain.hf import traits

_IMPLEMENTATION = "shardtrain_unpadded"
# In these blocks, nothing but attention mixes tokens or knows their positions.
_MODEL_TYPES = {"bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta"}


class RealTokens(NamedTuple):
    places_N: Tensor  # in the flattened batch
    mask_BT: Tensor

    def packed(self, padded: Tensor) -> Tensor:
        """(B, T, ...) to (1, N, ...)."""
        return padded.flatten(0, 1).index_select(0, self.places_N)[None]

    def padded(self, packed: Tensor) -> Tensor:
        zeros = packed.new_zeros(self.mask_BT.numel(), *packed.shape[2:])
        return zeros.index_copy_(0, self.places_N, packed[0]).unflatten(0, self.mask_BT.shape)


class UnpaddedEncoder:
    """A call without `real_tokens` runs as it did before."""

    def __init__(self, model: Any) -> None:
        transformers = require("transformers", "hf")
        transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)
        transformers.AttentionMaskInterface.register(_IMPLEMENTATION, transformers.masking_utils.sdpa_mask)
        model.config._attn_implementation = _IMPLEMENTATION
        self.tokens: RealTokens | None = None  # of the block that is running
        blocks = next(part for part in model.base_model.modules() if isinstance(part, nn.ModuleList))
        for block in blocks:
            block.forward = partial(self._block, block.forward, block is blocks[0], block is blocks[-1])
            for layer in block.modules():
                if isinstance(layer, nn.Dropout):
                    layer.forward = partial(self._dropout, layer)  # type: ignore[method-assign]
                elif hasattr(layer, "is_causal"):
                    layer.unpadded = self  # type: ignore[assignment]

    @classmethod
    def of(cls, model: Any) -> "UnpaddedEncoder | None":
        config: Any = getattr(model, "config", None)
        if getattr(config, "model_type", None) not in _MODEL_TYPES or not traits.is_unaltered(model):
            return None
        is_unusual = getattr(config, "is_decoder", False) or getattr(config, "chunk_size_feed_forward", 0)
        return None if is_unusual or config._attn_implementation != "sdpa" else cls(model)

    @staticmethod
    def arguments(batch: Mapping[str, Any]) -> dict[str, Any]:
        """The batch with `real_tokens` for its mask. On the host, or their number would come from the GPU."""
        arguments = dict(batch)
        if isinstance(mask := batch.get("attention_mask"), Tensor) and mask.ndim == 2 and mask[:, 0].all():
            del arguments["attention_mask"]
            if not mask.all():
                arguments["real_tokens"] = RealTokens(mask.flatten().nonzero().flatten(), mask.bool())
        return arguments

    def _block(
        self,
        forward: Callable[..., Tensor],
        is_first: bool,
        is_last: bool,
        hidden: Tensor,
        *args: Any,
        real_tokens: RealTokens | None = None,
        **kwargs: Any,
    ) -> Tensor:
        self.tokens = real_tokens  # here, so that it is also set when the block is recomputed
        hidden = forward(real_tokens.packed(hidden) if real_tokens and is_first else hidden, *args, **kwargs)
        return real_tokens.padded(hidden) if real_tokens and is_last else hidden

    def _dropout(self, layer: nn.Dropout, hidden: Tensor) -> Tensor:
        if self.tokens is None or not (layer.training and layer.p):
            return nn.Dropout.forward(layer, hidden)
        return self.tokens.packed(nn.Dropout.forward(layer, self.tokens.padded(hidden)))


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if (tokens := module.unpadded.tokens) is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    padded_BHTK = (tokens.padded(x.transpose(1, 2)).transpose(1, 2) for x in (query, key, value))
    mixed_BTHK, _ = sdpa_attention_forward(module, *padded_BHTK, tokens.mask_BT[:, None, None], **options)
    return tokens.packed(mixed_BTHK), None
