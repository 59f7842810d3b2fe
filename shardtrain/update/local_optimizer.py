"""An ordinary torch optimizer over the shards that this rank steps."""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.distributed.shard import Shard
from shardtrain.optim.base import BaseOptimizer
from shardtrain.terminal import log
from shardtrain.update.groups import Options
from shardtrain.update.methods import Method

_NOT_ATTRIBUTES = ("defaults", "state", "param_groups")


@dataclass
class ShardState:
    """All that an optimizer remembers about one shard. It names no rank, so any layout can take it up."""

    own: dict[str, Any] = field(default_factory=dict)
    group: dict[str, Any] = field(default_factory=dict)  # what the optimizer wrote into the shard's group
    shared: dict[str, Any] = field(default_factory=dict)  # what it keeps under no parameter
    attributes: dict[str, Any] = field(default_factory=dict)  # what it has changed on itself


class LocalOptimizer:
    def __init__(self, method: Method, shards: Sequence[Shard], options: dict[str, Options]) -> None:
        self.shards = shards
        self._method, self._options = method, options
        self._weights = [shard.weight if method.needs == "elements" else shard.rows() for shard in shards]
        self._parameters = [nn.Parameter(weight) for weight in self._weights]  # views of the same memory
        self.start_again()

    def start_again(self) -> None:
        """With a new optimizer, since some make their state when they are built."""
        method = self._method
        groups: dict[str, Options] = {}
        for shard, parameter in zip(self.shards, self._parameters, strict=True):
            own = self._options[shard.name]
            groups.setdefault(repr(own), own | {"params": []})["params"].append(parameter)
        with method.guard():
            self.optimizer = method.create(list(groups.values()), **method.options)
        self._settings = [
            {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
            for group in self.optimizer.param_groups
        ]
        self._first_attributes = copy.deepcopy(self._attributes())

    def step(self, grads: Sequence[Tensor | None], lr_scale: float) -> None:
        """Steps even with no gradient at all: some optimizers count steps, or talk to other replicas."""
        for group, settings in zip(self.optimizer.param_groups, self._settings, strict=True):
            if settings.get("lr") is not None:
                group["lr"] = settings["lr"] * lr_scale
        for parameter, grad in zip(self._parameters, grads, strict=True):
            parameter.grad = grad
        with self._method.guard():
            self.optimizer.step()
        for weight, parameter in zip(self._weights, self._parameters, strict=True):
            parameter.grad = None
            if parameter.data_ptr() != weight.data_ptr():  # it assigned to `.data`
                parameter.data = weight.copy_(parameter.data)

    @property
    def default_lr(self) -> float | None:
        lr = self.optimizer.defaults.get("lr")
        return None if lr is None else float(lr)

    def state_bytes(self) -> int:
        leaves = torch.utils._pytree.tree_leaves(list(self.optimizer.state.values()))
        return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))

    def export_state(self) -> list[ShardState]:
        state: dict[Any, Any] = self.optimizer.state
        shared = {key: value for key, value in state.items() if isinstance(key, str)}
        written: dict[Tensor, Options] = {}
        for group, settings in zip(self.optimizer.param_groups, self._settings, strict=True):
            changes = _changed({k: v for k, v in group.items() if k not in ("params", "lr")}, settings)
            written |= dict.fromkeys(group["params"], changes)
        attributes = _changed(self._attributes(), self._first_attributes)
        return [
            ShardState(dict(state.get(p, {})), written.get(p, {}), shared, attributes)
            for p in self._parameters
        ]

    def import_state(self, read: Callable[[Shard], ShardState]) -> None:
        # Not `load_state_dict`: it would restore the old recipe's options and cast every tensor to fp32.
        groups = {parameter: group for group in self.optimizer.param_groups for parameter in group["params"]}
        state: dict[Any, Any] = self.optimizer.state
        for shard, parameter in zip(self.shards, self._parameters, strict=True):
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

    def pooled_statistics(self) -> dict[str, float]:
        """Numbers that it has worked out and keeps under no one parameter."""
        state = self.export_state()[0]
        found = (state.group | state.shared | state.attributes).items()
        scalars = {
            k: v for k, v in found if isinstance(v, float) or (isinstance(v, Tensor) and v.numel() == 1)
        }
        return {key: float(value) for key, value in scalars.items()}

    def _attributes(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self.optimizer).items() if k not in _NOT_ATTRIBUTES and _is_plain(v)}


def _changed(values: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    def is_same(value: Any, first: Any) -> bool:
        return callable(value) or (not isinstance(value, Tensor) and repr(value) == repr(first))

    return {
        key: value for key, value in values.items() if not (key in before and is_same(value, before[key]))
    }


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_plain(list(value.items()))
    if isinstance(value, list | tuple | deque):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | Tensor | None) and not isinstance(value, nn.Parameter)
