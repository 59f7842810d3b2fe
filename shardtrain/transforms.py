"""The changes that we make to a model's modules, in order, and the two ways to make one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum, auto
from typing import Any
from weakref import WeakKeyDictionary

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


class Transform(IntEnum):
    """What replaces a module's `forward`, from the inside out.

    Replacing `forward`, not the module, keeps the parameters' names and leaves the engines' hooks outside.
    """

    STAND_IN = auto()  # a copy that is only probed skips costly modules
    TASK = auto()  # a quicker way to the same loss, such as the chunked head
    CAST = auto()  # 16-bit passes over fp32 weights. It calls the class's code, so nothing may be inside it
    RECOMPUTE_AND_COMPILE = auto()  # blocks, once the layers inside them have their casts
    SPLIT = auto()  # context, tensor and expert parallelism, whose collectives go around the above
    FP32_NORM = auto()  # norms of an engine with 16-bit weights
    WRITE_GUARD = auto()  # outside the compiled graph, which it would break
    REPLAY = auto()  # for the time of a trace, a block stands for those like it


_outermost: WeakKeyDictionary[Any, Transform] = WeakKeyDictionary()


def replace_forward(
    module: Any, transform: Transform, forward: Callable[..., Any], until: ExitStack | None = None
) -> None:
    """For the module's life, or `until` that stack closes."""
    inner = _outermost.get(module, transform)
    assert inner <= transform, f"{transform.name} must be applied before {inner.name}"
    if until is None:
        module.forward, _outermost[module] = forward, transform
    else:
        until.enter_context(patched(module, "forward", forward))


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Inside, an attribute of an object or a Python module has this value. It leaves no trace."""
    own = vars(owner)
    was_own, before = name in own, own.get(name)
    own[name] = value
    try:
        yield
    finally:
        own[name] = before
        if not was_own:
            del own[name]
