"""Tracing a model that goes by the values of its inputs, such as where its images stand."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)


class KnownValues(TorchDispatchMode):
    """Inside a `FakeTensorMode`: what follows from the batch, and from no weight, is really computed."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if any(isinstance(tensor, FakeTensor) for tensor in tensors):
            if func.overloadpacket in _INDEXING:
                args = (args[0], [place for index in args[1] for place in _places(index)], *args[2:])
            return func(*args, **kwargs)
        # A new tensor of floats may be large, and is about to be filled from the weights.
        if not tensors and isinstance(made := func(*args, **kwargs), Tensor) and made.is_floating_point():
            return made
        with unset_fake_temporarily():
            return func(*args, **kwargs)


def _places(index: Tensor | None) -> tuple[Tensor | None, ...]:
    """A mask's values decide the result's shape, and those of its indices do not."""
    if index is None or isinstance(index, FakeTensor) or index.dtype != torch.bool:
        return (index,)
    with unset_fake_temporarily():
        return index.nonzero(as_tuple=True)
