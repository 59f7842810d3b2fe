"""Users' own code, named in a recipe as `file.py:name` or `package.module:name`."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from shardtrain.errors import RunError, ShardtrainError, UserError
from shardtrain.extras import import_without_downloads

_WRONG_PATH = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)


def load_object(reference: str, key: str) -> Any:
    """What the recipe's `key` refers to."""
    location, _, name = reference.rpartition(":")
    with blame(key, reference):
        module = _import_file(location) if location.endswith(".py") else import_without_downloads(location)
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise UserError(f"{key}: {location} defines no '{name}'.") from None


def load_factory(reference: str, key: str) -> Callable[..., Any]:
    """The callable that the recipe's `key` refers to."""
    if not callable(factory := load_object(reference, key)):
        raise UserError(f"{key}: {reference} is a {type(factory).__name__}, not a function or class.")
    return factory


@contextmanager
def blame(key: str, reference: str) -> Iterator[None]:
    """Report an exception from a user's code as one message, with the line of theirs that raised it."""
    try:
        yield
    except (ShardtrainError, MemoryError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if frame.filename == reference.rpartition(":")[0]] or frames
        where = f"{theirs[-1].filename}:{theirs[-1].lineno}"
        # A file system or a network may work at the next attempt, so a launcher should restart the run.
        may_pass = isinstance(error, OSError) and not isinstance(error, _WRONG_PATH)
        raise (RunError if may_pass else UserError)(
            f"{key}: {reference} raised {type(error).__name__}: {error} ({where})"
        ) from error


@cache
def _import_file(location: str) -> ModuleType:
    path = Path(location)
    # Its own name lets worker processes unpickle its classes, unless another module has that name.
    taken = path.stem in sys.modules or path.stem in sys.stdlib_module_names
    name = f"{path.stem}_{len(sys.modules)}" if taken else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.path.append(str(path.parent))  # so that it can import the files beside it
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
