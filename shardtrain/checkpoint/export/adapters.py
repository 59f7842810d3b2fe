"""How peft names a LoRA model's tensors, and how an adapter folds into its weight."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardtrain.checkpoint.manifest import AdapterRecord
from shardtrain.hf.internals import ORIGINAL, is_in_adapter
from shardtrain.weights.lazy import LazyTensor, by_rows

ADAPTER_FILE, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
ADAPTER_PREFIX = "base_model.model."  # of every key in that file


def is_in_plain_model(name: str) -> bool:
    return not is_in_adapter(name) and ORIGINAL not in name


@dataclass(frozen=True)
class SavedAdapter:
    record: AdapterRecord
    up: LazyTensor
    down: LazyTensor
    magnitude: LazyTensor | None = None  # DoRA's

    def folded_into(self, weight: LazyTensor) -> LazyTensor:
        def read(start: int, stop: int) -> Tensor:
            up, down = self.up.whole().float(), self.down.whole().float()
            return fold_(weight.read(start, stop).float(), start, weight.shape, up, down, self.record)

        folded = LazyTensor(weight.shape, torch.float32, read)
        if self.magnitude is None:
            return folded
        if self.record.transposed:
            return _with_lengths(folded.transposed(), self.magnitude).transposed()
        return _with_lengths(folded, self.magnitude)


def _with_lengths(weight: LazyTensor, lengths: LazyTensor) -> LazyTensor:
    width = weight.shape[1]

    def read(first: int, last: int) -> Tensor:
        rows = weight.read(first * width, last * width).view(-1, width)
        return rows * (lengths.read(first, last) / rows.norm(dim=1))[:, None]

    return by_rows(weight.shape, weight.dtype, width, read)


def fold_(
    weight: Tensor, start: int, shape: Sequence[int], up: Tensor, down: Tensor, adapter: AdapterRecord
) -> Tensor:
    """Add the adapter to `weight`, the range from `start` on of a flattened parameter of this shape."""
    (*stack, height, width), stop = shape, start + len(weight)
    experts, size = stack[0] if stack else 1, height * width
    for expert in range(start // size, -(-stop // size)):  # as peft lays out their factors
        own_up, own_down = up[:, expert::experts], down.chunk(experts)[expert]
        left, right = (own_down.T, own_up.T) if adapter.transposed else (own_up, own_down)
        low, high = max(start - expert * size, 0), min(stop - expert * size, size)
        rows = left[low // width : -(-high // width)] @ right
        target = weight.narrow(0, expert * size + low - start, high - low)
        target.add_(rows.view(-1).narrow(0, low % width, high - low), alpha=adapter.scale)
    return weight
