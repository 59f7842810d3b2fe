import os
import tempfile

import pytest

pytest.register_assert_rewrite("tests.support")

# Before torch is imported, and inherited by every process that a test starts.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the suite is for gloo ranks; scripts/gpu-check is for GPUs
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # hundreds of ranks would each compile the package
_cache = tempfile.TemporaryDirectory(prefix="shardtrain-test-cache-")
os.environ["XDG_CACHE_HOME"] = _cache.name
