"""The work that `mfu` counts, as PaLM does: no recomputation, and no discount for the causal mask."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from shardtrain.data.feed import MicroBatch
from shardtrain.models.gpt import Block
from shardtrain.weights.blueprint import Blueprint

FORWARD, FROZEN, TRAINED = 2, 4, 6  # for each weight. A frozen one passes a gradient on, and gets none
_HAVE_SCORES = ("full_attention", "sliding_attention", "chunked_attention", "attention", "hybrid")


@dataclass(frozen=True)
class TokenFlops:
    of_weights: int
    of_each_key: Mapping[int | None, int]  # by the layers' window

    @classmethod
    def of(cls, blueprint: Blueprint, is_own_reference: bool = False) -> "TokenFlops":
        """`is_own_reference`: the model also runs forward without its adapters."""
        model, weights, keys = blueprint.module, 0.0, Counter[int | None]()
        consulted = blueprint.frozen.module if blueprint.frozen else model if is_own_reference else None
        for weight, used in _used_weights(model):
            weights += used * (TRAINED if weight.requires_grad else FROZEN)
        for window, width in _attention_widths(model):
            keys[window] += TRAINED * width
        if consulted is not None:
            is_adapter = lambda weight: consulted is model and weight.requires_grad  # noqa: E731
            weights += FORWARD * sum(
                used for weight, used in _used_weights(consulted) if not is_adapter(weight)
            )
            for window, width in _attention_widths(consulted):
                keys[window] += FORWARD * width
        return cls(round(weights), keys)

    def at(self, length: float) -> float:
        """For a token in a sample of that length."""
        return self.of_weights + sum(
            n * min(length, window or length) for window, n in self.of_each_key.items()
        )


def attended_length(micro_batches: Iterable[MicroBatch]) -> float:
    """The mean, over the tokens, of the length of their row or, where it is packed, of their sample."""
    pairs = tokens = 0
    for batch in (micro.data for micro in micro_batches if micro.samples):
        if isinstance(batch, Mapping) and "input_ids" in batch:
            ids: Any = batch["input_ids"]
            positions: Any = batch.get("position_ids")
            is_packed = positions is not None and positions.shape == ids.shape and not positions.is_cuda
            pairs += 2 * int(positions.sum()) + ids.numel() if is_packed else ids.numel() * ids.shape[-1]
            tokens += ids.numel()
    return pairs / max(tokens, 1)


def _used_weights(module: nn.Module, share: float = 1.0) -> Iterator[tuple[nn.Parameter, float]]:
    """Each matrix, with how many of its elements a token is multiplied by."""
    if not isinstance(module, nn.Embedding):  # a lookup; a head that is tied to it counts as the head
        yield from ((p, share * p.numel()) for p in module.parameters(recurse=False) if p.ndim > 1)
    for name, child in module.named_children():
        yield from _used_weights(child, share * _chosen_share(module, child) if name == "experts" else share)


def _chosen_share(layer: nn.Module, experts: Any) -> float:
    """Of its experts, for a token. The layer, its router or its config says how many."""
    places = [
        part for module in (layer, *layer.children()) for part in (module, getattr(module, "config", None))
    ]
    said = (getattr(place, key, None) for place in places for key in ("top_k", "num_experts_per_tok"))
    chosen = next((count for count in said if isinstance(count, int)), None)
    is_list = isinstance(experts, nn.ModuleList | nn.ModuleDict)
    count = len(experts) if is_list else next((len(p) for p in experts.parameters() if p.ndim == 3), None)
    return min(1.0, chosen / count) if chosen and count else 1.0


def _attention_widths(model: Any) -> Iterator[tuple[int | None, int]]:
    """For each layer that attends: its window, and the width of its queries plus that of its values."""
    yield from ((None, 2 * block.qkv.in_features) for block in model.modules() if isinstance(block, Block))
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        return
    config = model.config.get_text_config()
    if not isinstance(heads := getattr(config, "num_attention_heads", None), int) or not heads:
        return
    head = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // heads
    queries, values = (getattr(config, key, None) or head for key in ("qk_head_dim", "v_head_dim"))
    window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    for kind in kinds or ["sliding_attention"] * getattr(config, "num_hidden_layers", 0):
        if kind in _HAVE_SCORES:
            yield (
                window if kind in ("sliding_attention", "chunked_attention") else None,
                heads * (queries + values),
            )
