"""An ordinary torch optimizer over the shards that this rank steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from shardtrain.distributed.shard import Shard
from shardtrain.errors import UserError
from shardtrain.optim.base import BaseOptimizer
from shardtrain.seeds import generator_states
from shardtrain.terminal import log
from shardtrain.update.groups import Options
from shardtrain.update.methods import Method
from shardtrain.update.schedule import UNSCHEDULED, Rates, Scheduler
from shardtrain.update.users.capture import memory_of
from shardtrain.update.users.state import SortedState, StateKeeper

_NOT_ATTRIBUTES = ("defaults", "state", "param_groups")


@dataclass
class ShardState:
    """What a built-in optimizer remembers about one shard. It names no rank, so any layout can take it up."""

    own: dict[str, Any] = field(default_factory=dict)
    # Earlier releases stored users' optimizers in this form too:
    group: dict[str, Any] = field(default_factory=dict)  # what the optimizer wrote into the shard's group
    shared: dict[str, Any] = field(default_factory=dict)  # what it keeps under no parameter
    attributes: dict[str, Any] = field(default_factory=dict)  # what it has changed on itself


class DrewRandomNumbers(UserError):
    """An optimizer that sees only part of the model did so, and other instances drew the same numbers."""


class LocalOptimizer:
    def __init__(self, method: Method, shards: Sequence[Shard], options: dict[str, Options]) -> None:
        self.shards = shards
        self._method, self._options = method, options
        self._weights = [shard.weight if method.needs == "elements" else shard.rows() for shard in shards]
        self.parameters = [nn.Parameter(weight) for weight in self._weights]  # views of the same memory
        for shard, parameter in zip(shards, self.parameters, strict=True):
            vars(parameter).update(method.attributes.get(shard.name, {}))
        self._must_not_draw = method.users_module is not None and method.needs != "model"
        self.start_again()

    def start_again(self) -> None:
        """With a new optimizer, since some make their state when they are built."""
        method = self._method
        groups: dict[str, Options] = {}
        for shard, parameter in zip(self.shards, self.parameters, strict=True):
            own = self._options[shard.name]
            groups.setdefault(repr(own), own | {"params": []})["params"].append(parameter)
        with method.guard():
            self.optimizer = method.create(list(groups.values()), **method.options)
        self._scheduler = Scheduler(self.optimizer, list(groups.values()), method.options)
        if method.users_module is not None:
            self.set_mode("train")
            named = {shard.name: p for shard, p in zip(self.shards, self.parameters, strict=True)}
            with method.guard():
                self._keeper = StateKeeper(self.optimizer, named, method.users_module)

    def step(self, grads: Sequence[Tensor | None], rates: Rates = UNSCHEDULED) -> None:
        """Steps even with no gradient at all: some optimizers count steps, or talk to other replicas."""
        self._scheduler.apply(rates)
        for parameter, grad in zip(self.parameters, grads, strict=True):
            parameter.grad = grad
        # Python's own generator is left out, since any thread of any library may draw from that.
        generators = self._must_not_draw and generator_states(self._weights[0].device, of_python=False)
        with self._method.guard():
            self.optimizer.step()
        if generators and generators != generator_states(self._weights[0].device, of_python=False):
            raise DrewRandomNumbers(
                f"optimizer.needs: {self._method.name} has begun to draw random numbers, so the result would "
                "depend on the ranks. Set optimizer.needs: model, and run it again to resume."
            )
        self._write_back()

    @property
    def has_modes(self) -> bool:
        """Whether it has `train()` and `eval()`, between which it may change the weights."""
        return all(callable(getattr(self.optimizer, mode, None)) for mode in ("train", "eval"))

    def set_mode(self, mode: Literal["train", "eval"]) -> None:
        if self.has_modes:
            with self._method.guard():
                getattr(self.optimizer, mode)()
            self._write_back()

    @property
    def default_lr(self) -> float | None:
        lr = getattr(self.optimizer, "defaults", {}).get("lr")
        return None if lr is None else float(lr)

    def state_bytes(self) -> int:
        if self._method.users_module is None:
            leaves = torch.utils._pytree.tree_leaves(list(self.optimizer.state.values()))
            return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))
        weights = memory_of(self.parameters)
        return sum(size for address, size in memory_of(self.optimizer).items() if address not in weights)

    def export_users_state(self) -> SortedState:
        with self._method.guard():
            return self._keeper.export()

    def import_users_state(self, state: SortedState) -> None:
        with self._method.guard():
            self._keeper.load(state)
        self._write_back()

    def export_state(self) -> list[ShardState]:
        return [ShardState(dict(self.optimizer.state.get(p, {}))) for p in self.parameters]

    def import_state(self, read: Callable[[Shard], ShardState]) -> None:
        # Not `load_state_dict`: it would restore the old recipe's options and cast every tensor to fp32.
        groups = {parameter: group for group in self.optimizer.param_groups for parameter in group["params"]}
        state: dict[Any, Any] = self.optimizer.state
        for shard, parameter in zip(self.shards, self.parameters, strict=True):
            saved = read(shard)
            if saved.own:
                state[parameter] = saved.own
            state.update(saved.shared)
            groups.get(parameter, {}).update(saved.group)
            vars(self.optimizer).update(
                {k: v for k, v in saved.attributes.items() if k not in _NOT_ATTRIBUTES}
            )

    def recut_state(self, shard: Shard, start: int, states: Sequence[ShardState]) -> ShardState:
        """A shard's state, out of those of consecutive chunks that cover it from the element `start` on.

        Optimizers that let a tensor be cut keep each state tensor's first dimension in the order of its rows.
        """
        optimizer, row = self.optimizer, shard.shape[1:]
        assert isinstance(optimizer, BaseOptimizer)
        if not states[0].own:  # it has had no gradient yet
            return states[0]
        options = optimizer.defaults | self._options[shard.name]
        found = {key: tuple(value.shape) for key, value in states[0].own.items() if key != "step"}
        as_one = optimizer.state_shapes(shard.shape, options | {"stacked": False})
        if found == as_one != optimizer.state_shapes(shard.shape, options):
            log.warning(f"{shard.name} was stepped as one tensor, so its optimizer state starts again.")
            return replace(states[0], own={})
        rows_before = (shard.start - start) // row.numel()
        before = optimizer.state_shapes((rows_before, *row), options) if rows_before else {}
        own = {key: value for key, value in states[0].own.items() if key == "step"}
        for key, shape in optimizer.state_shapes(shard.rows().shape, options).items():
            joined = torch.cat([state.own[key] for state in states if key in state.own])
            own[key] = joined.narrow(0, before[key][0] if key in before else 0, shape[0]).clone()
        return replace(states[0], own=own)

    def _write_back(self) -> None:
        is_users = self._method.users_module is not None
        for weight, parameter in zip(self._weights, self.parameters, strict=True):
            parameter.grad = None
            if is_users and parameter.data_ptr() != weight.data_ptr():  # it assigned to `.data`
                parameter.data = weight.copy_(parameter.data)
