"""All that a user's optimizer remembers, sorted by parameter, so that another layout can take it up."""

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from shardtrain.optim.base import members_of
from shardtrain.update.users.capture import CLASS, GROUP, TAG, Capture, Restore, is_of_parameter

Path = tuple[Any, ...]  # keys, from the top of a tree


@dataclass
class SortedState:
    by_parameter: dict[str, dict[Path, Any]]  # the last key of a path says how the parameter is referred to
    shared: dict[str, Any]  # the rest of the tree


class StateKeeper:
    """Reads and writes an optimizer's `state_dict()` and attributes.

    Plain values that are still as the constructor left them are not stored. So a recipe's options may change
    at a resume, and what depends on the instance's tensors is made anew for other ones.
    """

    def __init__(self, optimizer: Optimizer, parameters: Mapping[str, Tensor], module: str) -> None:
        self._optimizer, self._parameters = optimizer, parameters
        self._restore = Restore(parameters, [module, *(kind.__module__ for kind in type(optimizer).__mro__)])
        self._at_first: Any = {}
        with suppress(Exception):  # it can train all the same, and `export` will give the reason
            self._at_first = tree_map_only(Tensor, _if_scalar, self._capture())

    def export(self) -> SortedState:
        by_parameter: dict[str, dict[Path, Any]] = {name: {} for name in self._parameters}

        def sort(tree: Any, first: Any, path: Path) -> Any:
            first, rest = first if _is_branch(first) else {}, {}
            for key, value in tree.items():
                if is_of_parameter(key):
                    kept = _changes(value, first.get(key, {})) if key[0] == GROUP else value
                    by_parameter[key[1]][*path, key[0]] = kept
                elif _is_branch(value):
                    inner = sort(value, first.get(key), (*path, key))
                    if inner.keys() - {CLASS} or not _is_branch(first.get(key)):
                        rest[key] = inner
                elif key == CLASS or key not in first or not _is_same(value, first[key], scalars=False):
                    rest[key] = value
            return rest

        return SortedState(by_parameter, sort(self._capture(), self._at_first, ()))

    def load(self, state: SortedState) -> None:
        optimizer, tree = self._optimizer, _joined(state)
        saved, attributes = tree.get("state_dict", {}), tree.get("attributes", {})
        if _loads_as_torch_does(optimizer):  # which would also turn every tensor into fp32
            own = {"state": optimizer.state, "param_groups": optimizer.param_groups}
            self._restore.into(own, saved)
            optimizer.__setstate__(own)
        else:
            containers = {key: vars(optimizer).get(key) for key in ("state", "param_groups")}
            template = optimizer.state_dict()
            optimizer.load_state_dict(
                self._numbered(self._restore.into(self._named(template), saved), template)
            )
            _keep_containers(optimizer, containers)
            self._restore.into(self._named(optimizer.state_dict()), saved)  # undoes what loading has rounded
        self._restore.into(vars(optimizer), attributes)

    def _capture(self) -> dict[str, Any]:
        optimizer, capture = self._optimizer, Capture(self._parameters)
        state_dict = capture.of_state_dict(self._named(optimizer.state_dict()))
        attributes = {k: v for k, v in vars(optimizer).items() if not k.startswith("_optimizer_")}  # hooks
        besides: list[Any] = [optimizer]
        if _loads_as_torch_does(optimizer):  # any other `state_dict` may leave some of these out
            besides += optimizer.state, optimizer.param_groups
        return {"state_dict": state_dict, "attributes": capture.of_attributes(attributes, besides)}

    def _named(self, state_dict: Any) -> Any:
        """With parameters in place of their numbers, which depend on what else the instance steps."""
        if not isinstance(state_dict, dict):
            return state_dict
        if (parameters := self._by_number(state_dict)) is None:
            return {key: self._named(value) for key, value in state_dict.items()}
        return _rekeyed(state_dict, parameters)

    def _numbered(self, named: Any, template: Any) -> Any:
        if not isinstance(template, dict) or not isinstance(named, dict):
            return named
        if (parameters := self._by_number(template)) is None:
            return {key: self._numbered(value, template.get(key)) for key, value in named.items()}
        return _rekeyed(named, {parameter: number for number, parameter in parameters.items()})

    def _by_number(self, state_dict: dict[Any, Any]) -> dict[Any, Tensor] | None:
        """If this is torch's usual state dict, of this optimizer or of one that it wraps."""
        saved, groups = state_dict.get("param_groups"), self._optimizer.param_groups
        if not isinstance(state_dict.get("state"), dict) or not isinstance(saved, list):
            return None
        if [len(group["params"]) for group in saved] != [len(group["params"]) for group in groups]:
            return None
        return dict(zip(members_of(saved), members_of(groups), strict=True))


def _rekeyed(state_dict: dict[str, Any], new: Mapping[Any, Any]) -> dict[str, Any]:
    state = {new.get(key, key): value for key, value in state_dict["state"].items()}
    groups = [group | {"params": [new[p] for p in group["params"]]} for group in state_dict["param_groups"]]
    return state_dict | {"state": state, "param_groups": groups}


def _joined(state: SortedState) -> dict[str, Any]:
    def copied(tree: Any) -> Any:
        return {key: copied(value) for key, value in tree.items()} if _is_branch(tree) else tree

    tree = copied(state.shared)
    for name, values in state.by_parameter.items():
        for (*path, kind), value in values.items():
            branch = tree
            for key in path:
                branch = branch.setdefault(key, {})
            branch[kind, name] = value
    return tree


def _loads_as_torch_does(optimizer: Optimizer) -> bool:
    methods = (getattr(optimizer, name) for name in ("state_dict", "load_state_dict"))
    is_inherited = all(getattr(method, "__func__", None) in vars(Optimizer).values() for method in methods)
    return is_inherited and not any(hooks for key, hooks in vars(optimizer).items() if "state_dict_p" in key)


def _keep_containers(optimizer: Optimizer, before: dict[str, Any]) -> None:
    """torch replaces these as it loads, and a wrapper would no longer share them with what it wraps."""
    state, groups = before["state"], before["param_groups"]
    if state is not None and optimizer.state is not state:
        state.update(optimizer.state)
        optimizer.state = state
    if groups is not None and optimizer.param_groups is not groups:
        for group, loaded in zip(groups, optimizer.param_groups, strict=True):
            group.update(loaded)
        optimizer.param_groups = groups


def _is_branch(tree: Any) -> bool:
    return isinstance(tree, dict) and TAG not in tree


def _if_scalar(tensor: Tensor) -> Tensor | None:
    return tensor.detach().clone() if tensor.ndim == 0 else None


def _changes(group: dict[str, Any], first: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in group.items() if k not in first or not _is_same(v, first[k], scalars=True)}


def _is_same(value: Any, first: Any, scalars: bool) -> bool:
    """No tensor is, as it may come from the first weights, but with `scalars` an option such as `lr`."""
    if type(value) is not type(first):
        return False
    if isinstance(value, Tensor):
        return scalars and value.ndim == 0 and torch.equal(value, first)
    if isinstance(value, dict):
        return value.keys() == first.keys() and all(_is_same(value[k], first[k], scalars) for k in value)
    if isinstance(value, list | tuple | deque):
        return len(value) == len(first) and all(map(_is_same, value, first, [scalars] * len(value)))
    return not hasattr(value, "__array__") and (value is first or value == first)
