"""An ordinary torch optimizer over the parts of parameters that this rank steps."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from shardtrain.update.groups import Options
from shardtrain.update.methods import Method


@dataclass(frozen=True, eq=False)
class Part:
    """A range of a parameter, shaped as the optimizer is to see it."""

    name: str
    start: int
    weight: Tensor


@dataclass
class PartState:
    """All that an optimizer remembers about one part. It names no rank, so any layout can take it up."""

    own: dict[str, Any] = field(default_factory=dict)
    group: dict[str, Any] = field(default_factory=dict)  # what the optimizer wrote into the part's group
    shared: dict[str, Any] = field(default_factory=dict)  # what it keeps under no parameter


class LocalOptimizer:
    def __init__(self, method: Method, parts: Sequence[Part], options: dict[str, Options]) -> None:
        self.parts = parts
        self._method = method
        self._parameters = [nn.Parameter(part.weight) for part in parts]  # views of the same memory
        groups: dict[str, Options] = {}
        for part, parameter in zip(parts, self._parameters, strict=True):
            own = options[part.name]
            groups.setdefault(repr(own), own | {"params": []})["params"].append(parameter)
        with method.guard():
            self.optimizer = method.create(list(groups.values()), **method.options)
        self._settings = [
            {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
            for group in self.optimizer.param_groups
        ]

    def step(self, grads: Sequence[Tensor | None], lr_scale: float) -> None:
        """Steps even with no gradient at all: some optimizers count steps, or talk to other replicas."""
        for group, settings in zip(self.optimizer.param_groups, self._settings, strict=True):
            if settings.get("lr") is not None:
                group["lr"] = settings["lr"] * lr_scale
        for parameter, grad in zip(self._parameters, grads, strict=True):
            parameter.grad = grad
        with self._method.guard():
            self.optimizer.step()
        for part, parameter in zip(self.parts, self._parameters, strict=True):
            parameter.grad = None
            if parameter.data_ptr() != part.weight.data_ptr():  # it assigned to `.data`
                parameter.data = part.weight.copy_(parameter.data)

    @property
    def default_lr(self) -> float | None:
        lr = self.optimizer.defaults.get("lr")
        return None if lr is None else float(lr)

    def state_bytes(self) -> int:
        leaves = torch.utils._pytree.tree_leaves(list(self.optimizer.state.values()))
        return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))

    def export_state(self) -> list[PartState]:
        state: dict[Any, Any] = self.optimizer.state
        shared = {key: value for key, value in state.items() if isinstance(key, str)}
        written: dict[Tensor, Options] = {}
        for group, settings in zip(self.optimizer.param_groups, self._settings, strict=True):
            changes = {
                key: value
                for key, value in group.items()
                if key not in ("params", "lr") and not (key in settings and _same(value, settings[key]))
            }
            written |= dict.fromkeys(group["params"], changes)
        return [PartState(dict(state.get(p, {})), written.get(p, {}), shared) for p in self._parameters]

    def import_state(self, read: Callable[[Part], PartState]) -> None:
        # Not `load_state_dict`: it would restore the old recipe's options and cast every tensor to fp32.
        groups = {parameter: group for group in self.optimizer.param_groups for parameter in group["params"]}
        state: dict[Any, Any] = self.optimizer.state
        for part, parameter in zip(self.parts, self._parameters, strict=True):
            saved = read(part)
            if saved.own:
                state[parameter] = saved.own
            state.update(saved.shared)
            groups.get(parameter, {}).update(saved.group)


def _same(value: Any, setting: Any) -> bool:
    return callable(value) or (not isinstance(value, Tensor) and repr(value) == repr(setting))
