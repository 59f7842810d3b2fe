"""How peft names a LoRA model's tensors, and how an adapter folds into its weight."""

from collections.abc import Sequence

from torch import Tensor

from shardtrain.checkpoint.manifest import AdapterRecord
from shardtrain.hf.internals import ORIGINAL, is_in_adapter

ADAPTER_FILE, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
ADAPTER_PREFIX = "base_model.model."  # of every key in that file


def is_in_plain_model(name: str) -> bool:
    return not is_in_adapter(name) and ORIGINAL not in name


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
