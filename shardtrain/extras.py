"""Optional dependencies."""

import importlib
from types import ModuleType

from shardtrain.errors import UserError


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra of shardtrain installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{error.name} is not installed. Install it with: pip install 'shardtrain[{extra}]'"
        ) from error
