"""Running a language model up to its head, and learning what it would have done after it.

Models scale and cap their logits in their own code, each under other names. So the model is handed a
stand-in for the logits, which notes those operations. Any other one gets the real logits.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from shardtrain.losses.logits import Logits, Squash
from shardtrain.transforms import Transform, patched, replace_forward


class DeferredHead:
    def __init__(self, model: nn.Module, head: nn.Linear) -> None:
        path = next(name for name, module in model.named_modules() if module is head)
        parent, _, self._attribute = path.rpartition(".")
        self._parent, self._head = model.get_submodule(parent), head

        # The loss runs inside a call of the head, because that is when an engine has gathered its weights.
        def forward(hidden: Tensor, use: Callable[[Logits], Any] | None = None) -> Any:
            if use is None:
                return nn.Linear.forward(head, hidden)
            parts = getattr(head, "output_parts", None)  # of a vocabulary that is split along `tp`
            return use(Logits(hidden, head.weight, head.bias, parts=parts))

        replace_forward(head, Transform.TASK, forward)

    def standing_in(self) -> AbstractContextManager[None]:
        """Inside, the model returns `DeferredLogits`. The head stays in the table of modules."""
        return patched(self._parent, self._attribute, self)

    def __call__(self, hidden: Tensor) -> "DeferredLogits":
        return DeferredLogits(self._head, hidden, Squash())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)


class DeferredLogits:
    def __init__(self, head: nn.Module, hidden: Tensor, squash: Squash) -> None:
        self.head, self.hidden, self.squash = head, hidden, squash

    @cached_property
    def real(self) -> Tensor:
        return self.squash(self.head(self.hidden))

    @property
    def is_pending(self) -> bool:
        """Real logits may have been written to, so once they exist, they are the only truth."""
        return "real" not in vars(self)

    def use(self, scored: Tensor | None, function: Callable[[Logits], Any]) -> Any:
        """Calls it with the logits of the `scored` flat positions, while the head's weights are gathered."""
        hidden = self.hidden.flatten(0, -2)
        return self.head(
            hidden if scored is None else hidden[scored],
            lambda own: function(own._replace(squash=self.squash)),
        )

    def __mul__(self, factor: Any) -> Any:
        if not (self.is_pending and isinstance(factor, int | float) and factor):
            return self.real * factor
        scale, cap = self.squash
        return self._with(Squash(scale * factor) if cap is None else Squash(scale, cap * factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor)

    def tanh(self) -> Any:
        if self.is_pending and self.squash.cap is None:
            return self._with(Squash(self.squash.scale, 1.0))
        return self.real.tanh()

    def float(self) -> Any:
        return self if self.is_pending else self.real.float()  # the loss is in fp32 anyway

    def contiguous(self) -> Any:
        return self if self.is_pending else self.real.contiguous()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):  # a probe must not cost the logits
            raise AttributeError(name)
        return getattr(self.real, name)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        args, kwargs = tree_map_only(cls, lambda logits: logits.real, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _with(self, squash: Squash) -> "DeferredLogits":
        return DeferredLogits(self.head, self.hidden, squash)


def _on_real_logits(name: str) -> Callable[..., Any]:
    return lambda logits, *others: getattr(logits.real, name)(*others)


for _name in ("add", "radd", "sub", "rsub", "neg", "pow", "matmul", "getitem", "setitem", "lt", "gt"):
    setattr(DeferredLogits, f"__{_name}__", _on_real_logits(f"__{_name}__"))
