"""Compile the device's library, once for each version of its source and of torch."""

import hashlib
import runpy
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import SkipTest

from filelock import FileLock

SOURCE = Path(__file__).with_name("device")
# Not XDG_CACHE_HOME, which the suite replaces with an empty folder on every run.
CACHE = Path.home() / ".cache" / "shardtrain-pretend-cuda"


class Unavailable(SkipTest):
    """This machine cannot have the device. pytest skips a test or fixture that raises it."""


def built_library():
    torch = Path(find_spec("torch").origin).parent
    version = runpy.run_path(str(torch / "version.py"))
    if version["cuda"] or version["hip"]:
        raise Unavailable(f"the pretend CUDA device needs a CPU build of torch, not {version['__version__']}")
    if sys.platform != "linux":
        raise Unavailable("the pretend CUDA device needs Linux")

    flags = ["-std=c++20", "-O0", "-w", "-shared", "-fPIC", f"-I{torch}/include", f"-L{torch}/lib"]
    flags += ["-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib"]
    sources = [path.read_text() for path in (torch / "version.py", *sorted(SOURCE.iterdir()))]
    library = CACHE / f"{hashlib.sha256(repr([flags, sources]).encode()).hexdigest()[:16]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            compile_to(library, flags)
    return library


def compile_to(library, flags):
    compiler = shutil.which("g++") or shutil.which("clang++")
    if compiler is None:
        raise Unavailable("the pretend CUDA device needs a C++ compiler, and neither g++ nor clang++ is here")
    unfinished = library.with_suffix(".partial")
    subprocess.run([compiler, SOURCE / "library.cpp", *flags, "-o", unfinished], check=True, timeout=600)
    unfinished.replace(library)
