"""Each optimizer that a recipe can name: how to make one, and what it needs to see."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, Literal

import torch

from shardtrain import optim
from shardtrain.config.schema.optimizer import FactoryConfig, OptimizerConfig
from shardtrain.errors import UserError
from shardtrain.factories import blame, load_factory
from shardtrain.update.groups import Options

Shape = Sequence[int]


@dataclass(frozen=True)
class Method:
    name: str
    needs: Literal["elements", "tensors", "model"]
    create: Callable[..., torch.optim.Optimizer]
    options: Options
    # For a shape and its options: the size of its state, and the rows at whose multiples it can be cut.
    state_elements: Callable[[Shape, Options], int] = lambda shape, options: prod(shape)
    independent_rows: Callable[[Shape, Options], int | None] = lambda shape, options: None
    knows_stacks: bool = False  # with the option `stacked`, it steps each matrix of a stack alone
    guard: Callable[[], AbstractContextManager[None]] = nullcontext  # around calls into its code


def choose_method(config: OptimizerConfig, fast_bf16: bool = False, **arguments: Any) -> Method:
    """`arguments` go to the optimizer's class, beside the recipe's options."""
    if isinstance(config, FactoryConfig):
        return _users_method(config)
    options = config.options()
    if config.name == "adamw":
        return Method("AdamW", "elements", partial(torch.optim.AdamW, fused=True), options, _adamw_state)
    if config.name == "sgd":
        # Not fused: that one cannot start the momentum of a parameter whose first gradient comes late.
        return Method("SGD", "elements", partial(torch.optim.SGD, foreach=True), options, _sgd_state)
    if options.get("ns_precision") == "auto":
        options["ns_precision"] = "bf16" if fast_bf16 else "fp32"
    cls = next(getattr(optim, name) for name in optim.__all__ if name.lower() == config.name)
    create = partial(cls, **arguments)
    return Method(cls.__name__, cls.needs, create, options, cls.state_elements, cls.independent_rows, True)


def _users_method(config: FactoryConfig) -> Method:
    factory = load_factory(config.factory, "optimizer.factory")
    name = config.factory.rpartition(":")[2]

    def create(groups: list[Options], **options: Any) -> torch.optim.Optimizer:
        # A plain function may expect plain parameters, so groups are passed only where there are some.
        plain = len(groups) == 1 and groups[0].keys() == {"params"}
        optimizer = factory(groups[0]["params"] if plain else groups, **options)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UserError(
                f"optimizer.factory: {name} returned {type(optimizer).__name__}, not an Optimizer."
            )
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            raise UserError(
                f"optimizer.factory: {name} needs a closure, to evaluate the loss again within a step. "
                "Only optimizers that step from one gradient are supported."
            )
        return optimizer

    guard = partial(blame, "optimizer.factory", config.factory)
    return Method(name, config.needs or "tensors", create, config.options(), guard=guard)


def _adamw_state(shape: Shape, options: Options) -> int:
    return prod(shape) * (3 if options["amsgrad"] else 2)


def _sgd_state(shape: Shape, options: Options) -> int:
    return prod(shape) if options["momentum"] else 0
