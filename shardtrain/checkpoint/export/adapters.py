"""How peft names a LoRA model's tensors, and how an adapter folds into its weight."""

from collections.abc import Sequence

from torch import Tensor

from shardtrain.checkpoint.manifest import AdapterRecord

ADAPTER_FILE, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
ADAPTER_PREFIX = "base_model.model."  # of every key in that file

# peft keeps a module that it trains whole beside the frozen original, under these names.
TRAINED_COPY, ORIGINAL = ".modules_to_save.default.", ".original_module."


def plain_name(name: str) -> str:
    """What a tensor is called in the model without adapters."""
    return name.replace(".base_layer", "").replace(TRAINED_COPY, ".").replace(ORIGINAL, ".")


def is_in_plain_model(name: str) -> bool:
    return ".lora_" not in name and ORIGINAL not in name


def factor_names(layer: str) -> tuple[str, str]:
    """Up, then down."""
    return f"{layer}.lora_B.default.weight", f"{layer}.lora_A.default.weight"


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
