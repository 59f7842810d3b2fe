"""A copy of a model that runs the same code, and costs little to hold and to run however large that is."""

import copy
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from shardtrain.models.blocks import find_blocks
from shardtrain.transforms import Transform, replace_forward
from shardtrain.weights.blueprint import Blueprint, assign

SMALL = 2**18  # elements. Such a tensor keeps its values, which may have to be positive or near one
SHALLOW_ABOVE = 20_000_000  # parameters
_NOISE, _STD, _ALIGNMENT = 1_000_003, 0.02, 64


def stand_in(blueprint: Blueprint, device: torch.device, seed: int, in_place: bool) -> Blueprint:
    """Large tensors are views of one pool of noise, and have no gradient. Tensors of zeros are noise too, or
    they would hide what comes before them, as an adapter's second matrix does."""
    module = blueprint.module if in_place else _copy_without_weights(blueprint.module)
    parameters = dict(module.named_parameters())
    largest = max(parameter.numel() for parameter in parameters.values()) + _ALIGNMENT * len(parameters)
    noise = _STD * torch.randn(min(largest, _NOISE), generator=torch.Generator().manual_seed(seed))
    pool = noise.to(device).repeat(-(-largest // len(noise)))
    for index, (name, parameter) in enumerate(parameters.items()):
        value = pool[index * _ALIGNMENT :][: parameter.numel()].view(parameter.shape)
        if parameter.numel() > SMALL:
            parameter.requires_grad_(False)
        else:
            true = blueprint.read_weight(name)
            value = (true if true.any() else value).to(device, copy=True)
        assign(parameter, value)
    if sum(map(torch.numel, parameters.values())) > SHALLOW_ABOVE:
        _skip_repeated_blocks(module)
    frozen = blueprint.frozen and stand_in(blueprint.frozen, device, seed + 1, in_place)
    filled = Blueprint(
        module, lambda name, start, stop: parameters[name].detach().view(-1)[start:stop], frozen=frozen
    )
    filled.move_buffers(device)
    return filled


def _copy_without_weights(module: nn.Module) -> nn.Module:
    empty = {}
    for parameter in module.parameters():
        empty[id(parameter)] = nn.Parameter(
            torch.empty_like(parameter, device="meta"), parameter.requires_grad
        )
        vars(empty[id(parameter)]).update(vars(parameter))
    return copy.deepcopy(module, empty)


def _skip_repeated_blocks(model: nn.Module) -> None:
    """Of a run of like blocks, the first two and the last one stay. The others repeat the second's output."""
    names = {module: name for name, module in model.named_modules()}
    runs = defaultdict(list)
    for block in find_blocks(model):
        parts = tuple((type(part), *(p.shape for p in part.parameters(False))) for part in block.modules())
        runs[names[block].rpartition(".")[0], parts].append(block)
    skipped = {block for run in runs.values() for block in run[2:-1]}
    latest: dict[str, Any] = {}  # by the list that the blocks are in

    def remember(parent: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        latest[parent] = forward(*args, **kwargs)
        return latest[parent]

    for (parent, _), run in runs.items():
        for block in run:
            repeat = partial(lambda parent, *_args, **_kwargs: latest[parent], parent)
            forward = repeat if block in skipped else partial(remember, parent, block.forward)
            replace_forward(block, Transform.STAND_IN, forward)
