"""New weights that depend on the seed alone."""

import torch
from torch import Tensor

from shardtrain.seeds import derive_seed


def initial_weight(name: str, shape: torch.Size, layers: int, seed: int) -> Tensor:
    """One parameter of a new GPT, drawn without building the others."""
    if len(shape) == 1:
        return torch.ones(shape) if name.endswith("weight") else torch.zeros(shape)
    # Layers that write to the residual stream start smaller, so that its size does not grow with depth.
    std = 0.02 / (2 * layers) ** 0.5 if name.endswith("_out.weight") else 0.02
    generator = torch.Generator().manual_seed(derive_seed(seed, name))
    return torch.empty(shape).normal_(0, std, generator=generator)
