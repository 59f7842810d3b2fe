"""Each optimizer that a recipe can name: how to make one, and what it needs to see."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any

import torch

from shardtrain import optim
from shardtrain.config.schema.optimizer import (
    AdamW8bitConfig,
    FactoryConfig,
    Needs,
    OptimizerConfig,
    names_object,
)
from shardtrain.errors import UserError
from shardtrain.extras import require
from shardtrain.factories import blame, load_factory, load_object
from shardtrain.seeds import drawing_apart
from shardtrain.update.groups import Options
from shardtrain.update.users.solo import alone

Shape = Sequence[int]


@dataclass(frozen=True)
class Method:
    name: str
    needs: Needs
    create: Callable[..., torch.optim.Optimizer]
    options: Options
    # For a shape and its options: the size of its state, and the rows at whose multiples it can be cut.
    state_elements: Callable[[Shape, Options], int] = lambda shape, options: prod(shape)
    independent_rows: Callable[[Shape, Options], int | None] = lambda shape, options: None
    knows_stacks: bool = False  # with the option `stacked`, it steps each matrix of a stack alone
    guard: Callable[[], AbstractContextManager[None]] = nullcontext  # around calls into its code
    users_module: str | None = None  # where its factory is, if it is the user's
    attributes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # of the parameters, by name


def choose_method(
    config: OptimizerConfig, fast_bf16: bool = False, seed: int = 0, **arguments: Any
) -> Method:
    """`arguments` go to the optimizer's class, beside the recipe's options."""
    if isinstance(config, AdamW8bitConfig):
        require("bitsandbytes", "qlora")
    if isinstance(config, FactoryConfig | AdamW8bitConfig):
        return _users_method(config, seed)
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


def _users_method(config: FactoryConfig | AdamW8bitConfig, seed: int) -> Method:
    # A module may take the default group as it is imported. Here every rank makes its group of one, too, as
    # all must: torch names some groups by how many there are.
    with alone():
        factory = load_factory(config.factory, "optimizer.factory")
    name = config.factory.rpartition(":")[2]

    def create(groups: list[Options], **options: Any) -> torch.optim.Optimizer:
        parameters = [parameter for group in groups for parameter in group["params"]]
        # A plain function may expect plain parameters, so groups are passed only where there are some.
        plain = len(groups) == 1 and groups[0].keys() == {"params"}
        with drawing_apart(parameters[0].device, seed, step=0):
            optimizer = factory(parameters if plain else _with_objects(groups), **_with_objects(options))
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

    @contextmanager
    def guard() -> Iterator[None]:
        with alone(), blame("optimizer.factory", config.factory):
            yield

    module = getattr(factory, "__module__", "")
    return Method(name, config.needs or "tensors", create, config.options(), guard=guard, users_module=module)


def _with_objects(value: Any) -> Any:
    """A copy of a recipe's arguments, in which each reference to code has become its object."""
    match names_object(value):
        case "import":
            return load_object(value["import"], "optimizer.args")
        case "factory":
            build = load_factory(value["factory"], "optimizer.args")
            args = _with_objects(value.get("args", {}))
            with blame("optimizer.args", value["factory"]):
                return build(*args) if isinstance(args, list) else build(**args)
    if isinstance(value, dict):
        return {key: _with_objects(item) for key, item in value.items()}
    return [_with_objects(item) for item in value] if isinstance(value, list) else value


def _adamw_state(shape: Shape, options: Options) -> int:
    return prod(shape) * (3 if options["amsgrad"] else 2)


def _sgd_state(shape: Shape, options: Options) -> int:
    return prod(shape) if options["momentum"] else 0
