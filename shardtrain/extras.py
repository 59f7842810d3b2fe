"""Optional dependencies."""

import importlib
import shlex
from importlib import metadata
from types import ModuleType

from shardtrain.errors import UserError


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say how to install the extra of shardtrain that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{error.name} is not installed. Install it with: {install_command(extra)}"
        ) from error


def install_command(extra: str) -> str:
    """Names the extra's own packages, since shardtrain is on no index."""
    try:
        requirements = metadata.requires("shardtrain") or []
    except metadata.PackageNotFoundError:
        return f"pip install '.[{extra}]', in shardtrain's source folder"
    packages = [line.partition(";")[0] for line in requirements if line.endswith(f'extra == "{extra}"')]
    return shlex.join(["pip", "install", *packages])
