"""What a causal language model does in a pass, seen on a weightless copy with a few tokens."""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from logging import getLogger
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from shardtrain.errors import ShardtrainError
from shardtrain.hf import internals
from shardtrain.terminal import log, quietly
from shardtrain.transforms import Transform, replace_forward

Seen = TypeVar("Seen")

_IMPLEMENTATION = "shardtrain-dry-run"
_TOKENS = 3
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Behaviour:
    describes_masks: bool  # attention is given the model's keywords, and its mask's window
    balances_experts: bool  # by a term in its loss
    adds_other_terms: bool  # to its cross-entropy, such as a z-loss
    window: int | None = None  # the narrowest of its masks'


_seen: dict[tuple[type, str], Behaviour] = {}


def behaviour_of(model: Any) -> Behaviour:
    """For a class of transformers, or a subclass that keeps its `forward`. The model is left as it is."""
    kind = _stock_class(model)
    # A factory may have changed a coefficient after the model took it from its config.
    numbers = {name: value for name, value in vars(model).items() if type(value) in (int, float)}
    key = kind, repr((model.config.to_dict(), numbers))
    if key not in _seen:
        # If it cannot be seen, assume what leads to the plain path.
        plain = Behaviour(False, getattr(model.config.get_text_config(), "output_router_logits", False), True)
        _seen[key] = observed_apart(lambda: _observe(_weightless_copy(kind, model.config, numbers))) or plain
    return _seen[key]


def has_state_of_its_own(model: Any) -> bool:
    """Whether it keeps its past elsewhere than in one of the standard caches, whose rows can be picked."""

    @torch.no_grad()
    def observe() -> bool:
        light = _weightless_copy(_stock_class(model), model.config, {})
        with _WithoutWeights():
            cache = light(torch.zeros(1, _TOKENS, dtype=torch.long), use_cache=True).get("cache")
        return type(cache).__module__ != "transformers.cache_utils"

    return bool(observed_apart(observe))


def _stock_class(model: Any) -> type:
    return next(cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers."))


def observed_apart(observe: Callable[[], Seen]) -> Seen | None:
    """In a thread, which is free of the caller's autocast and modes, such as a trace's. None if it fails."""
    try:
        with (
            torch.random.fork_rng(devices=[]),
            quietly(getLogger("transformers")),
            ThreadPoolExecutor(1) as apart,
        ):
            return apart.submit(observe).result()
    except ShardtrainError:
        raise
    except Exception:  # a model's code may need real values, in any way
        log.debug("A pass of the model cannot be followed without weights.", exc_info=True)
        return None


def _weightless_copy(kind: type, config: Any, numbers: dict[str, float]) -> Any:
    internals.set_attention_name(config := copy.deepcopy(config), "eager")  # which every model accepts
    with internals.without_initialising(), torch.device("meta"):
        model = kind(config)
    vars(model).update(numbers)
    for module in model.modules():
        for name, tensor in [*module.named_buffers(recurse=False), *vars(module).items()]:
            if isinstance(tensor, Tensor):
                setattr(module, name, _ones_like(tensor))
        for name, vector in list(module.named_parameters(recurse=False)):
            if vector.ndim < 2:
                setattr(module, name, nn.Parameter(_ones_like(vector), requires_grad=False))
        if internals.is_stacked_experts(module) or _is_recurrent(module):
            replace_forward(module, Transform.STAND_IN, lambda hidden_states, *_, **__: hidden_states)
    return model


def _is_recurrent(module: nn.Module) -> bool:
    """Mamba's mixer and its kin, which pad even a few tokens to a chunk, and so take seconds."""
    convolves = any(isinstance(child, nn.Conv1d) for child in module.children())
    return convolves and any(name.endswith("A_log") for name, _ in module.named_parameters())


@torch.no_grad()
def _observe(model: Any) -> Behaviour:
    calls, ids = _Calls(), torch.zeros(1, _TOKENS, dtype=torch.long)
    keywords: dict[str, Any] = {"labels": ids, "use_cache": False}
    with ExitStack() as stack:
        if internals.takes_attention_functions(model):
            stack.enter_context(internals.with_attention(_IMPLEMENTATION, calls.attend, calls.mask))
            internals.set_attention_name(model.config.get_text_config(), _IMPLEMENTATION)
            keywords["sample_starts"] = torch.tensor([0, _TOKENS])
        stack.enter_context(internals.with_cross_entropy(model, calls.cross_entropy))
        stack.enter_context(internals.with_balancing_loss(model, lambda *_, **__: torch.zeros(())))
        with _WithoutWeights():
            output = model(ids, **keywords)
    others = bool(calls.losses and output.loss != 0)  # only old models compute a cross-entropy themselves
    balances = isinstance(output.get("aux_loss"), Tensor) or (others and bool(output.get("router_logits")))
    describes_masks = bool(calls.described) and all(calls.described)
    window = min((window for _, window in calls.windows if window), default=None)
    return Behaviour(describes_masks, balances, others, window)


@dataclass
class _Calls:
    """Stands in for the functions that a model calls, and notes how it does."""

    windows: list[tuple[Tensor, int | None]] = field(default_factory=list)  # of each mask that it asked for
    described: list[bool] = field(default_factory=list)  # for each attention
    losses: bool = False

    def mask(self, local_size: int | None = None, **_: Any) -> Tensor:
        self.windows.append((torch.zeros(1, 1, _TOKENS, _TOKENS), local_size or None))
        return self.windows[-1][0]

    def attend(
        self, _layer: Any, query: Tensor, _key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        told = options.get("sliding_window") or None
        agrees = any(mask is attention_mask and window == told for mask, window in self.windows)
        self.described.append(agrees and "sample_starts" in options)
        rows, heads, length, _ = query.shape
        return torch.ones(rows, length, heads, value.shape[-1]), None

    def cross_entropy(self, *_: Any, **__: Any) -> Tensor:
        self.losses = True
        return torch.zeros(())


class _WithoutWeights(TorchFunctionMode):
    """What a weight makes of real values is all ones. So a model may still branch on its positions."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func == Tensor.device.__get__:
            return _HOST
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if len({tensor.is_meta for tensor in tensors}) < 2:
            return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs or {}))
        return tree_map_only(Tensor, _ones_like, func(*args, **kwargs))


def _ones_like(tensor: Tensor) -> Tensor:
    return torch.ones_like(tensor, device=_HOST)
