"""The variables that give a new process the device."""

import os
from pathlib import Path

from tests.pretend_cuda.build import built_library

# It names no product, so no table of peak FLOPs matches it and no report passes for a GPU's.
DEVICE_NAME = "Pretend CUDA device (host memory, not a GPU)"

HERE = Path(__file__).parent


def pretend_environment(gpus=2, memory_mb=80_000, log=None):
    """Variables to add to a subprocess's environment. Raises `Unavailable`, which skips a test.

    Past `memory_mb` a rank gets torch.OutOfMemoryError. `log` is a folder for `read_events`.
    """
    search_path = [HERE / "startup", os.environ.get("PYTHONPATH"), HERE.parents[1]]
    return {
        "PRETEND_CUDA_LIBRARY": str(built_library()),
        "PRETEND_CUDA_BYTES": str(int(memory_mb * 1e6)),
        "PRETEND_CUDA_LOG": str(Path(log).absolute()) if log else "",
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "PYTHONPATH": os.pathsep.join(str(folder) for folder in search_path if folder),
    }
