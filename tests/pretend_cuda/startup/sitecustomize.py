"""Python runs this at start-up. It installs the device when torch is imported, if it ever is."""

import ctypes
import os
import runpy
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path


class TorchLoader(SourceFileLoader):
    def exec_module(self, module):
        library = ctypes.CDLL(os.environ["PRETEND_CUDA_LIBRARY"], ctypes.RTLD_GLOBAL)  # see device/hooks.h
        super().exec_module(module)

        from tests.pretend_cuda.install import install

        install(library)


class TorchFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name)
        spec.loader = TorchLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, TorchFinder)
if "WARM_PYTHON" in os.environ:  # this file hides that one
    runpy.run_path(str(Path(__file__).parents[2] / "support/warm_python/startup/sitecustomize.py"))
