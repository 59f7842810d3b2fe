"""Python objects as trees of tensors and plain values, and back.

What is no plain container becomes a dict with a tag among its keys. Restoring writes into the objects that
are there already, so their functions, and the references between them, stay as the constructor made them.
"""

import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

# A key that stands for a parameter is stored as one of these and the parameter's name.
PARAMETER, ADDRESS, GROUP = "__parameter__", "__id__", "__group__"
CLASS = "__class__"  # beside an object's fields
TAG = "__tag__"  # of a value that is stored and restored as a whole
KEPT = {TAG: "kept"}  # in place of what is left to the optimizer's constructor

_PLAIN = (bool, int, float, str, type(None), torch.dtype, np.generic, np.ndarray)
_RANDOM = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class Capture:
    """One pass over an optimizer. The trees that it returns share their tensors with it."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._on_host = all(parameter.is_cpu for parameter in parameters.values())
        self._weights = set(memory_of(list(parameters.values())))
        self._stored: set[int] = set()  # addresses of the memory that `state_dict()` covers
        self._seen: set[int] = set()
        self._is_strict = True

    def of_state_dict(self, state: Any) -> Any:
        """A value that cannot be described stays as it is, for the checkpoint's writer to refuse."""
        tree = self._tree(state)
        self._stored = set(memory_of(tree))
        return tree

    def of_attributes(self, attributes: Mapping[str, Any], besides: Iterable[Any]) -> Any:
        """Without those `besides`, what points into the state dict, and handles such as files or groups."""
        self._is_strict = False
        self._seen |= set(map(id, besides))
        return self._tree(attributes)

    def _tree(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return {TAG: "enum", CLASS: _name_of(type(value)), "name": value.name}
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, _RANDOM):
            return _generator_state(value)
        if isinstance(value, torch.device):
            return {TAG: "device", "is_host": value.type == "cpu" and not self._on_host}
        if isinstance(value, set | frozenset):
            return {TAG: "set", "items": sorted(map(self._key, value), key=repr)}
        if id(value) in self._seen:
            return KEPT
        if not isinstance(value, dict | list | tuple | deque) and not _has_fields(value):
            return value if self._is_strict and not callable(value) else KEPT
        self._seen.add(id(value))
        tree = self._container(value)
        self._seen.remove(id(value))
        return tree

    def _container(self, value: Any) -> Any:
        if (groups := by_member(value, self._names)) is not None:
            fields = {id(group): self._tree(group | {"params": None}) for group in value}
            return {key: fields[id(group)] for key, group in groups.items()}
        if isinstance(value, list | tuple | deque):
            if not self._stored.isdisjoint(memory_of(value) if self._stored else ()):
                return KEPT  # an index of the state, which `load_state_dict` keeps in order
            items = [self._tree(item) for item in value]
            if isinstance(value, deque):
                return deque(items, value.maxlen)
            return items if isinstance(value, list) else tuple(items)
        fields = value if isinstance(value, dict) else vars(value)
        trees = {self._key(key): self._tree(item) for key, item in fields.items()}
        trees = {
            k: tree for k, tree in trees.items() if tree is not KEPT and (self._is_strict or _is_plain(k))
        }
        return trees if isinstance(value, dict) else {CLASS: _name_of(type(value))} | trees

    def _key(self, key: Any) -> Any:
        if id(key) in self._names:
            return PARAMETER, self._names[id(key)]
        return (ADDRESS, self._names[key]) if isinstance(key, int) and key in self._names else key

    def _tensor(self, tensor: Any) -> Any:
        if id(tensor) in self._names:
            return {TAG: "parameter", "name": self._names[id(tensor)]}
        if any(address in self._weights or address in self._stored for address in memory_of(tensor)):
            return KEPT
        if _is_distributed(tensor):  # over the optimizer's own mesh, of one rank
            return {TAG: "distributed", "parts": self._tensor(tensor.to_local())}
        if is_traceable_wrapper_subclass(tensor):
            names, context = tensor.__tensor_flatten__()
            inner = {name: self._tree(getattr(tensor, name)) for name in names}
            parts = [inner, self._tree(context), tuple(tensor.shape), tensor.stride()]
            return {TAG: "wrapper", CLASS: _name_of(type(tensor)), "parts": parts}
        if type(tensor) not in (Tensor, nn.Parameter):
            if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                return tensor
            parts = [self._tensor(tensor.as_subclass(Tensor)), self._tree(vars(tensor))]
            return {TAG: "subclass", CLASS: _name_of(type(tensor)), "parts": parts}
        tensor = tensor.detach() if tensor.requires_grad else tensor
        if tensor.is_complex():
            return {TAG: "complex", "parts": torch.view_as_real(tensor)}
        if tensor.is_sparse:
            return {TAG: "sparse", "parts": [tensor._indices(), tensor._values(), tuple(tensor.shape)]}
        return {TAG: "host", "parts": tensor} if tensor.is_cpu and not self._on_host else tensor


class Restore:
    """Writes captured trees into an optimizer's objects."""

    def __init__(self, parameters: Mapping[str, Tensor], modules: Iterable[str]) -> None:
        """`modules`: those of the optimizer's code. Only classes that their packages hold are ever made."""
        self._parameters = parameters
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._device = next(iter(parameters.values())).device
        self._packages = {module.partition(".")[0] for module in modules} - {"torch", "builtins"}

    @torch.no_grad()
    def into(self, present: Any, tree: Any) -> Any:
        """The value that `tree` describes: `present` itself, changed, wherever that can be done."""
        if isinstance(tree, Tensor):
            return _written(present, tree, self._device)
        if isinstance(tree, list | tuple | deque):
            return self._sequence(present, tree)
        if not isinstance(tree, dict):
            return tree
        if TAG in tree:
            return self._tagged(present, tree)
        if (groups := by_member(present, self._names)) is not None:
            for key, group in groups.items():
                self.into(group, {k: v for k, v in tree.get(key, {}).items() if k != "params"})
            return present
        if not isinstance(present, dict) and not _has_fields(present):
            kind = self._class(tree[CLASS]) if CLASS in tree else dict
            present = kind() if kind in (dict, SimpleNamespace) else object.__new__(kind)
        fields = present if isinstance(present, dict) else vars(present)
        for key, item in tree.items():
            if key != CLASS:
                fields[self._key(key)] = self.into(fields.get(self._key(key)), item)
        return present

    def _sequence(self, present: Any, tree: Any) -> Any:
        is_alike = isinstance(present, type(tree))
        before = present if is_alike and len(present) == len(tree) else [None] * len(tree)
        items = [self.into(old, item) for old, item in zip(before, tree, strict=True)]
        if isinstance(tree, tuple):
            return present._make(items) if hasattr(present, "_make") else tuple(items)
        if is_alike and getattr(present, "maxlen", None) == getattr(tree, "maxlen", None):
            present.clear()
            present.extend(items)
            return present
        return deque(items, tree.maxlen) if isinstance(tree, deque) else items

    def _key(self, key: Any) -> Any:
        if not is_of_parameter(key):
            return key
        return id(self._parameters[key[1]]) if key[0] == ADDRESS else self._parameters[key[1]]

    def _tagged(self, present: Any, tree: dict[str, Any]) -> Any:
        match tree[TAG]:
            case "kept":
                return present
            case "parameter":
                return self._parameters.get(tree["name"], present)
            case "enum":
                members = type(present) if isinstance(present, Enum) else self._class(tree[CLASS])
                return members[tree["name"]]
            case "device":
                return torch.device("cpu") if tree["is_host"] else self._device
            case "set":
                return set(map(self._key, tree["items"]))
            case "host":
                return _written(present, tree["parts"], torch.device("cpu"))
            case "distributed":
                if not _is_distributed(present):
                    raise LookupError("its state holds a DTensor that its constructor does not make")
                self.into(present.to_local(), tree["parts"])
                return present
            case "complex":
                return _written(present, torch.view_as_complex(tree["parts"]), self._device)
            case "sparse":
                return torch.sparse_coo_tensor(*self.into(None, tree["parts"]), check_invariants=True)
            case "wrapper":
                inner, context, shape, stride = tree["parts"]
                inner = {name: self.into(getattr(present, name, None), part) for name, part in inner.items()}
                unflatten = self._class(tree[CLASS]).__tensor_unflatten__
                return unflatten(inner, self.into(None, context), torch.Size(shape), stride)
            case "subclass":
                values, fields = self.into(None, tree["parts"])
                vars(tensor := values.as_subclass(self._class(tree[CLASS]))).update(fields)
                return tensor
        return _generator(present, tree, self._device)

    def _class(self, name: str) -> Any:
        """Among those that are loaded already: a checkpoint can neither import nor call anything."""
        module, _, qualified = name.partition(":")
        if name == _name_of(SimpleNamespace):
            return SimpleNamespace
        known = [*_subclasses(Tensor)] + [
            value
            for loaded, content in list(sys.modules.items())
            if loaded.partition(".")[0] in self._packages
            for value in vars(content).values()
            if isinstance(value, type)
            and not _is_standard(value)
            and not value.__module__.startswith("torch.")
        ]
        # A file is imported under another name if its own is taken.
        found = sorted(
            (k for k in known if k.__qualname__ == qualified), key=lambda k: k.__module__ != module
        )
        if not found:
            raise LookupError(f"its state holds a {qualified}, and the optimizer's package has no such class")
        return found[0]


def is_of_parameter(key: Any) -> bool:
    return isinstance(key, tuple) and len(key) == 2 and key[0] in (PARAMETER, ADDRESS, GROUP)


def by_member(value: Any, names: Mapping[int, str]) -> dict[tuple[str, str], dict[str, Any]] | None:
    """If `value` is a list of parameter groups, each parameter's group. Ranks have different groups."""
    if not isinstance(value, list) or not value:
        return None
    if not all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in value):
        return None
    members = [(names.get(id(parameter)), group) for group in value for parameter in group["params"]]
    if not members or any(name is None for name, _ in members):
        return None
    return {(GROUP, str(name)): group for name, group in members}


def memory_of(value: Any) -> dict[int, int]:
    """The address and size of each piece of tensor memory that `value` reaches."""
    found, seen, pending = {}, set(), [value]
    while pending:
        if isinstance(value := pending.pop(), _PLAIN[:-1]) or id(value) in seen:
            continue
        seen.add(id(value))
        if is_traceable_wrapper_subclass(value):
            pending += (getattr(value, name) for name in value.__tensor_flatten__()[0])
        elif isinstance(value, Tensor) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__:
            for part in (value._indices(), value._values()) if value.is_sparse else (value,):
                found[part.untyped_storage().data_ptr()] = part.untyped_storage().nbytes()
        elif isinstance(value, np.ndarray):
            found[value.ctypes.data] = value.nbytes
        elif isinstance(value, list | tuple | deque):
            pending += value
        elif isinstance(value, dict) or _has_fields(value):
            pending += (value if isinstance(value, dict) else vars(value)).values()
    return {address: size for address, size in found.items() if size}


def _written(present: Any, saved: Tensor, device: torch.device) -> Tensor:
    fits = type(present) in (Tensor, nn.Parameter) and not present.is_sparse and present.is_contiguous()
    if fits and (present.shape, present.dtype) == (saved.shape, saved.dtype):
        return present.copy_(saved)
    return saved.to(device, copy=True)


def _generator_state(generator: Any) -> dict[str, Any]:
    if isinstance(generator, torch.Generator):
        return {TAG: "torch", "state": generator.get_state().numpy(), "device": generator.device.type}
    if isinstance(generator, random.Random):
        return {TAG: "python", "state": generator.getstate()}
    if isinstance(generator, np.random.Generator):
        return {TAG: "numpy", "state": generator.bit_generator.state}
    return {TAG: "legacy numpy", "state": generator.get_state()}


def _generator(present: Any, tree: dict[str, Any], device: torch.device) -> Any:
    generator: Any = present if isinstance(present, _RANDOM) else None
    state = tree["state"]
    match tree[TAG]:
        case "torch":
            generator = generator or torch.Generator("cpu" if tree["device"] == "cpu" else device)
            generator.set_state(torch.tensor(state))
        case "python":
            (generator := generator or random.Random()).setstate(state)
        case "numpy":
            (generator := generator or np.random.default_rng()).bit_generator.state = state
        case _:
            (generator := generator or np.random.RandomState()).set_state(state)
    return generator


def _has_fields(value: Any) -> bool:
    """Whether it is an object of the optimizer's own making, as against a function, a logger or a model."""
    if isinstance(value, type | nn.Module | Enum) or not getattr(value, "__dict__", None):
        return False
    return isinstance(value, SimpleNamespace) or not _is_standard(type(value))


def _is_distributed(value: Any) -> bool:
    return type(value).__name__ == "DTensor"  # by name, since the import takes a second


def _is_plain(key: Any) -> bool:
    return all(map(_is_plain, key)) if isinstance(key, tuple) else isinstance(key, _PLAIN)


def _is_standard(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in sys.stdlib_module_names


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
