import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from shardtrain.forks import guard_forks

pytest.register_assert_rewrite("tests.support")

# Before torch is imported, and inherited by every process that a test starts.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the suite is for gloo ranks; scripts/gpu-check is for GPUs
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # hundreds of ranks would each compile the package
_cache = tempfile.TemporaryDirectory(prefix="shardtrain-test-cache-")
os.environ["XDG_CACHE_HOME"] = _cache.name
guard_forks()  # tests fork too, and leave process groups behind

# With more ranks than cores, gloo's network thread displaces the thread whose lock it needs, and then spins.
if hasattr(os, "SCHED_BATCH"):
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.fixture
def warm():
    """Variables under which a command's Python processes import nothing. See `warm_python` for the limits."""
    from tests.support.warm_python import warm_python

    with warm_python() as env:
        yield env


@pytest.fixture
def all_warm(warm, monkeypatch):
    """The same, for the processes that the code under test starts."""
    for name, value in warm.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def world():
    import torch.distributed as dist

    from shardtrain.distributed.rendezvous import join_world

    yield join_world(timeout_s=60)
    dist.destroy_process_group()


@pytest.fixture
def train_here(world, tmp_path, caplog, monkeypatch):
    """Trains a recipe on one rank in the test's own process, into `tmp_path/name`."""
    from shardtrain.config.plan import plan_recipe
    from shardtrain.config.ranks import detect_ranks
    from shardtrain.terminal import log
    from shardtrain.training.lifecycle import RunOptions, run_recipe
    from tests.support.ranks import Run, write_recipe

    monkeypatch.setattr(log, "propagate", True)
    monkeypatch.setattr(log, "handlers", [])
    caplog.set_level(logging.INFO, log.name)

    def train(content, name="run", **options):
        caplog.clear()
        plan = plan_recipe(write_recipe(tmp_path, content, name), [], detect_ranks(1))
        run_recipe(plan, world, RunOptions(**options))
        return Run(tmp_path / name, caplog.text)

    return train


# The longest files start first, so that the short ones can even out the workers' loads at the end.
LONGEST = (
    "parallel/test_split_weights.py",
    "test_scripts.py",
    "distributed/test_launch.py",
    "distributed/test_elastic.py",
    "parallel/test_split_sequences.py",
    "training/test_resume.py",
    "cuda/test_backends.py",
    "backends/test_parity.py",
    "test_docs.py",
    "cuda/test_gpu_check.py",
    "cuda/test_step.py",
    "cuda/test_tasks.py",
    "sizing/test_out_of_memory.py",
    "test_recipes.py",
    "tasks/test_supervised.py",
    "hf/test_hugging_face.py",
    "training/test_steering.py",
)


def pytest_collection_modifyitems(items):
    places = {Path(__file__).parent / name: place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path, len(places)))
