"""The work that `mfu` counts, as PaLM does: no recomputation, and no discount for the causal mask."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from shardtrain.data.feed import MicroBatch
from shardtrain.hf.traits import attention_widths, chosen_share
from shardtrain.models.gpt import Block
from shardtrain.weights.blueprint import Blueprint

FORWARD, FROZEN, TRAINED = 2, 4, 6  # for each weight. A frozen one passes a gradient on, and gets none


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
        yield from _used_weights(child, share * chosen_share(module, child) if name == "experts" else share)


def _attention_widths(model: Any) -> Iterator[tuple[int | None, int]]:
    yield from ((None, 2 * block.qkv.in_features) for block in model.modules() if isinstance(block, Block))
    yield from attention_widths(model)
