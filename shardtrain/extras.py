"""Optional dependencies."""

import importlib
import logging
import shlex
import sys
from importlib import metadata
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from shardtrain.errors import UserError


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say how to install the extra of shardtrain that brings it."""
    try:
        return import_without_downloads(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{error.name} is not installed. Install it with: {install_command(extra)}"
        ) from error


def import_without_downloads(module: str) -> ModuleType:
    """On some CPUs, importing bitsandbytes fetches code from the hub and runs it. peft imports it too."""
    may_fetch = module.partition(".")[0] in ("bitsandbytes", "peft") and "bitsandbytes" not in sys.modules
    if may_fetch and find_spec("bitsandbytes"):
        its_log = logging.getLogger("bitsandbytes.backends.cpu.ops")
        modules: dict[str, Any] = sys.modules
        fetcher, modules["kernels"], its_log.disabled = modules.get("kernels"), None, True
        try:
            importlib.import_module("bitsandbytes")
        finally:
            del modules["kernels"]
            modules.update({"kernels": fetcher} if fetcher else {})
            its_log.disabled = False
    return importlib.import_module(module)


def install_command(extra: str) -> str:
    """Names the extra's own packages, since shardtrain is on no index."""
    try:
        requirements = metadata.requires("shardtrain") or []
    except metadata.PackageNotFoundError:
        return f"pip install '.[{extra}]', in shardtrain's source folder"
    packages = [line.partition(";")[0] for line in requirements if line.endswith(f'extra == "{extra}"')]
    return shlex.join(["pip", "install", *packages])
