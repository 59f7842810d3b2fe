"""Whether a model's sequences can be split.

They can if, attention aside, the model treats each token alone, and knows its place only from `position_ids`.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from shardtrain.backends.base import Backend
from shardtrain.parallel.context_parallel import refusal
from shardtrain.preflight.harness import Finding

PROBED_TOKENS = 11  # on each rank. A prime, so that no other dimension is taken for theirs
_POISONED = PROBED_TOKENS // 2
_ROUNDING = 0.02  # between equal rows in 16 bits


def check_slices(model: nn.Module, backend: Backend) -> Finding:
    """`model` is the backend's, or one that its task consults."""
    ids = torch.full((2, PROBED_TOKENS * backend.mesh.cp.size), 2)  # two rows, as a pair of replies needs
    batch, task = {"input_ids": ids, "targets": ids.clone()}, backend.objective.task
    reason = _why_slices_differ(
        model, lambda: backend.call(task.loss, task.to_device(batch, backend.mesh.world.device), 1)
    )
    return Finding(reason and str(refusal(reason)))


def _why_slices_differ(model: nn.Module, run_pass: Callable[[], object]) -> str | None:
    """`run_pass` takes the model forward over one token, repeated."""
    poisoned = _observe(model, run_pass, lambda positions: torch.ones_like(positions), poison=True)
    counted = _observe(model, run_pass, lambda p: torch.arange(p.shape[1], device=p.device).expand_as(p))
    untold = _observe(model, run_pass, lambda _: None)
    if poisoned.leaks:
        return f"the model mixes tokens outside attention, in {poisoned.leaks[0]}"
    if poisoned.options:
        return f"the model's attention takes {poisoned.options[0]}, which split attention does not"
    if not poisoned.inputs or poisoned.inputs[0].shape[1] != PROBED_TOKENS:
        return "the model does not hand its own tokens to transformers' attention function"
    alike = poisoned.inputs[0]
    if _differ(alike[:, 0], alike[:, -1]):
        return "the model does not take its positions from position_ids"
    if _differ(counted.inputs[0], untold.inputs[0]):
        return "the model does not count its positions from 0"
    return None


@dataclass(eq=False)
class _Observer:
    """Stands in for attention, and mixes no tokens."""

    inputs: list[Tensor] = field(default_factory=list)  # each token's queries and keys, layer by layer
    options: list[str] = field(default_factory=list)
    leaks: list[str] = field(default_factory=list)  # modules that spread the poison

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **unknown: Any) -> Tensor:
        self.options += unknown
        self.inputs.append(torch.cat([x.transpose(1, 2).flatten(2).float() for x in (query, key)], 2))
        own = query.mean(3, True) + key.mean((1, 3), True) + value.mean(1, True)
        return own.transpose(1, 2).to(value.dtype).contiguous()

    def inspect(self, name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        for hidden in filter(_is_by_token, tree_leaves(output)):
            if hidden[:, :_POISONED].isnan().any() or hidden[:, _POISONED + 1 :].isnan().any():
                self.leaks.append(name)


def _observe(
    model: Any, run_pass: Callable[[], object], positions: Callable[[Tensor], Any], poison: bool = False
) -> _Observer:
    """The poison is a NaN, which gets through even weights that start at zero."""
    observer = _Observer()

    def call_with(_model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"split_attention": observer, "position_ids": positions(kwargs["position_ids"])}

    def spoil(_embedding: nn.Module, _inputs: Any, embedded: Tensor) -> Tensor:
        return embedded.index_fill(1, torch.tensor([_POISONED], device=embedded.device), torch.nan)

    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(call_with, with_kwargs=True))
        if poison:
            hooks.enter_context(model.get_input_embeddings().register_forward_hook(spoil))
            for name, module in model.named_modules():
                if name:
                    hooks.enter_context(module.register_forward_hook(partial(observer.inspect, name)))
        run_pass()
    return observer


def _is_by_token(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 3 and value.shape[1] == PROBED_TOKENS


def _differ(one: Tensor, other: Tensor) -> bool:
    return bool((one - other).norm() > _ROUNDING * one.norm())
