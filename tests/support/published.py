"""Optimizers from PyPI, as attributes of this module. Use them only in processes of a test's own.

`scripts/setup dev` installs them beside the environment. Once imported, transformers and peft would use them.
"""

import importlib
import sys
from pathlib import Path

FOLDER = Path(sys.prefix, "optimizers")
PACKAGES = ("bitsandbytes", "mup", "prodigyopt", "schedulefree", "torchao")


def __getattr__(package):
    if package not in PACKAGES:
        raise AttributeError(package)
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    sys.modules["kernels"] = None  # or on some CPUs, bitsandbytes would fetch a kernel from the hub
    importlib.import_module("torchao.optim" if package == "torchao" else package)
    return sys.modules[package]
