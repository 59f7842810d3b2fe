"""Whether a causal language model can read several continuations of one prompt in one row.

Only real values show that, so it is tried on a copy whose matrices are replaced by cheap functions.
"""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.extras import require
from shardtrain.hf import internals
from shardtrain.hf.attention import says_all_about_its_mask
from shardtrain.hf.dry_run import behaviour_of, observed_apart
from shardtrain.hf.traits import is_transformers_class, is_unaltered, text_config
from shardtrain.transforms import Transform, replace_forward
from shardtrain.weights.blueprint import assign
from shardtrain.weights.weightless import without_weights

_PROMPT, _REPLY = 3, 4  # tokens
_LARGEST_DRAWN = 2**23  # elements, of a parameter that has no stand-in, such as a router's
_ALLOWED = 1e-3  # of the logits' size


def longest_branching_row(model: Any) -> float:
    """The most tokens in a row for which tokens meet only in attention, which takes a 4-D mask as given, and
    go by their `position_ids`. 0 if that is not so."""
    if not is_transformers_class(model) or not is_unaltered(model):
        return 0
    if internals.attention_name(text_config(model)) != "sdpa" or not says_all_about_its_mask(model):
        return 0
    if not observed_apart(partial(_reads_branches_apart, type(model), model.config)):
        return 0
    return behaviour_of(model).window or math.inf  # a mask that is given has no window


@torch.no_grad()
def _reads_branches_apart(kind: type, config: Any) -> bool:
    torch.default_generator.manual_seed(0)
    model: Any = without_weights(lambda: kind(copy.deepcopy(config))).eval()
    if any(isinstance(module, nn.Conv1d) for module in model.get_decoder().modules()):  # and slow to try
        return False
    _replace_weights(model)
    ids = torch.arange(_PROMPT + 2 * _REPLY) + 5
    is_seen = torch.ones(len(ids), len(ids), dtype=torch.bool).tril()
    is_seen[-_REPLY:, _PROMPT:-_REPLY] = False
    together = model(
        ids[None],
        attention_mask=torch.where(is_seen, 0, -torch.inf)[None, None],
        position_ids=is_seen.sum(1)[None] - 1,
        use_cache=False,
    ).logits[0]
    for branch in is_seen[[-_REPLY - 1, -1]]:
        alone = model(ids[branch][None], use_cache=False).logits[0]
        if not (together[branch] - alone).norm() < _ALLOWED * alone.norm():
            return False
    return True


def _replace_weights(model: Any) -> None:
    """A weight that is left without values is NaN, so that code which still reads it fails the trial."""
    linear = nn.Linear | require("transformers.pytorch_utils", "hf").Conv1D
    stand_in: Callable[..., Tensor] | None
    for module in model.modules():
        if isinstance(module, linear):
            shape = module.weight.shape
            outputs, inputs = shape if isinstance(module, nn.Linear) else reversed(shape)
            stand_in = partial(_mixed, torch.randint(inputs, (outputs,)), torch.randn(outputs).sign())
        elif type(module) is nn.Embedding or module is model.get_input_embeddings():
            stand_in = partial(_embedded, 10 * torch.randn(module.embedding_dim))
        else:
            stand_in = _unchanged if internals.is_stacked_experts(module) else None
        if stand_in:
            replace_forward(module, Transform.STAND_IN, stand_in)
        for parameter in module.parameters(recurse=False):
            if stand_in or parameter.numel() > _LARGEST_DRAWN:
                assign(parameter, torch.tensor(torch.nan).expand(parameter.shape))
            else:
                assign(parameter, 0.1 * torch.randn(parameter.shape) + (parameter.ndim == 1))


def _mixed(sources: Tensor, signs: Tensor, inputs: Tensor) -> Tensor:
    return inputs[..., sources] * signs


def _embedded(frequencies: Tensor, ids: Tensor) -> Tensor:
    return ((ids[..., None] + 1) * frequencies).sin()


def _unchanged(hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    return hidden_states
