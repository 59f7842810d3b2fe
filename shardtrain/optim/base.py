"""What the optimizers share: checked options, full-precision state, the `step` protocol and Adam's step."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.utils._pytree import tree_leaves, tree_map_only

from shardtrain.config.checks.validation import validate
from shardtrain.config.schema.base import Section

Group = dict[str, Any]
Options = Mapping[str, Any]
Shape = tuple[int, ...]
T = TypeVar("T")


class BaseOptimizer(torch.optim.Optimizer):
    """`state[param]` is a flat dict that describes that parameter alone. It is empty until a step."""

    schema: ClassVar[type[Section]] = Section  # its section of a recipe, which says what each option may be
    needs: ClassVar[Literal["elements", "tensors", "model"]] = "tensors"  # what it must see at once

    def __init__(self, params: ParamsT, arguments: Options) -> None:
        """`arguments` may be a constructor's `locals()`: those that the schema names are the defaults."""
        super().__init__(params, {k: v for k, v in arguments.items() if k in self.schema.model_fields})

    @classmethod
    def state_shapes(cls, shape: Sequence[int], options: Options) -> dict[str, Shape]:
        """The state tensors of a parameter of this shape, in a group with these options."""
        raise NotImplementedError

    @classmethod
    def state_elements(cls, shape: Sequence[int], options: Options) -> int:
        return sum(map(math.prod, cls.state_shapes(shape, options).values()))

    @staticmethod
    def independent_rows(shape: Sequence[int], options: Options) -> int | None:
        """Where the parameter can be cut into chunks that are optimized apart, to the same result.

        Cuts go along the first dimension at multiples of this number, and a remainder stays with the last
        chunk. None if it must stay whole.
        """
        return None

    def update(self) -> None:
        """Steps every parameter that has a gradient."""
        raise NotImplementedError

    def state_of(self, param: Tensor, options: Options) -> dict[str, Any]:
        """The parameter's state, which starts as zeros."""
        self.check_state(param, options)
        state = self.state[param]
        if not state:
            for key, shape in self.state_shapes(param.shape, options).items():
                state[key] = param.new_zeros(shape, dtype=state_dtype(param))
        return state

    def check_state(self, param: Tensor, options: Options) -> None:
        """Refuses state that does not fit, unless it took a stack for one tensor: that starts again."""
        found = {key: tuple(value.shape) for key, value in self.state[param].items() if key != "step"}
        wanted = self.state_shapes(param.shape, options)
        if not self.state[param] or found == wanted:
            return
        about = f"{type(self).__name__}: the state of a {tuple(param.shape)} parameter"
        if found != self.state_shapes(param.shape, {**options, "stacked": False}):
            raise ValueError(
                f"{about} was made with other options. It holds {found}; these options need {wanted}."
            )
        warnings.warn(
            f"{about} was saved for one tensor, which is now a stack of separate matrices. That state starts "
            "again from zero. Its weights, and the state of other parameters, carry on.",
            RuntimeWarning,
            stacklevel=2,
        )
        self.state[param].clear()

    def check_group(self, group: Group) -> None:
        name = type(self).__name__
        options = tree_map_only(np.generic, np.generic.item, {key: group[key] for key in self.defaults})
        checked, problems = validate(self.schema, options, "")
        for problem in problems:
            key = problem.key.partition(".")[0]
            raise ValueError(f"{name}: {key} {problem.message.replace('expected', 'must be', 1)}")
        for key, given in options.items():
            group[key] = getattr(checked, key)
            if tree_leaves(given) != tree_leaves(group[key]):  # only a recipe may have a number in quotes
                raise ValueError(f"{name}: {key} must be {group[key]!r}, not {given!r}.")
        for param in group["params"]:
            if not param.is_floating_point():
                raise ValueError(f"{name} optimizes real floating-point tensors, not {param.dtype}.")

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self.check_group(param_group)
        except ValueError:
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        if any(param.grad is not None and param.grad.is_sparse for param in members_of(self.param_groups)):
            raise ValueError(
                f"{type(self).__name__} needs dense gradients: build embeddings with sparse=False."
            )
        with torch.no_grad():
            self.update()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # torch rounds loaded state to its parameter's dtype. Hooks let us redo the copy from what the
        # user's pre-hooks made of `state_dict`, before their post-hooks see it.
        saved: dict[str, Any] = {}
        with (
            self.register_load_state_dict_pre_hook(lambda _, final: saved.update(final)),
            self.register_load_state_dict_post_hook(lambda _: self._copy_state(saved), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _copy_state(self, saved: dict[str, Any]) -> None:
        for index, param in zip(
            members_of(saved["param_groups"]), members_of(self.param_groups), strict=True
        ):
            for key, value in saved["state"].get(index, {}).items():
                if isinstance(value, Tensor):
                    self.state[param][key] = value.to(param.device, state_dtype(param), copy=True)


def is_stack(shape: Sequence[int], options: Options) -> bool:
    """Whether a tensor's leading dimensions count separate matrices. Older saved groups lack the option."""
    return len(shape) > 2 and bool(options.get("stacked"))


def state_dtype(param: Tensor) -> torch.dtype:
    return torch.promote_types(param.dtype, torch.float32)


def gradient(param: Tensor) -> Tensor:
    """The gradient in the state's precision. It may be `param.grad` itself: read it, never write it."""
    assert param.grad is not None
    return param.grad.to(state_dtype(param))


def descend(weight: Tensor, direction: Tensor, options: Options, scale: float = 1.0) -> None:
    """`W -= lr (scale direction + weight_decay W)`."""
    if options["weight_decay"]:
        weight.mul_(1 - options["lr"] * options["weight_decay"])
    weight.add_(direction, alpha=-options["lr"] * scale)


def adam_direction(
    state: Mapping[str, Tensor], grad: Tensor, step: int, betas: tuple[float, float], eps: float
) -> Tensor:
    """Advances `momentum` and `second_moment` in `state`, and returns their bias-corrected quotient."""
    beta1, beta2 = betas
    momentum = state["momentum"].lerp_(grad, 1 - beta1)
    second_moment = state["second_moment"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    correction1, correction2 = 1 - beta1**step, math.sqrt(1 - beta2**step)
    denominator = second_moment.sqrt().add_(eps * correction2).mul_(correction1 / correction2)
    return torch.div(momentum, denominator, out=denominator)


def members_of(groups: list[Group]) -> Iterator[Any]:
    return (param for group in groups for param in group["params"])


def batch_elements(device: torch.device) -> int:
    """The size of a batch and of its temporaries: within a CPU's cache, or enough to keep a GPU busy."""
    return 2**18 if device.type == "cpu" else 2**26


def pack(items: Iterable[T], size: Callable[[T], int], limit: float) -> Iterator[list[T]]:
    """Consecutive items in batches of at most `limit`. A larger item is a batch of its own."""
    batch: list[T] = []
    total = 0
    for item in items:
        if batch and total + size(item) > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size(item)
    if batch:
        yield batch
