"""Which device a rank takes, and what it says of GPUs that it cannot use."""

import os
import platform
import shutil
import subprocess

import pytest
import torch

from shardtrain.config import ranks
from shardtrain.distributed.device import ALLOCATOR_VARIABLES, choose_device, use_expandable_segments
from shardtrain.errors import UserError
from tests.support import mishaps
from tests.support.forked import Forked, finish_all, rank_variables
from tests.support.ranks import recipe, write_recipe

NVML = """
#include <stdlib.h>
int nvmlInit_v2(void) { return getenv("NVML_STATUS") ? atoi(getenv("NVML_STATUS")) : 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 4; return 0; }
int nvmlShutdown(void) { return 0; }
"""
ALL_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    if not shutil.which("cc") or platform.system() != "Linux" or ranks._installed_gpus():
        pytest.skip("the stand-in NVML needs a C compiler, and Linux without a GPU")
    library = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, "-xc", "-"]
    subprocess.run(command, input=NVML, text=True, check=True, timeout=60)
    return str(library)


@pytest.fixture
def start_run(nvml, tmp_path):
    path = write_recipe(tmp_path, recipe())
    return lambda env: Forked(mishaps.with_library, nvml, "run", path, env=env)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "cause"),
    [({}, "This node shows 4 GPUs, but torch"), ({"NVML_STATUS": 18}, "are of different versions")],
)
def test_gpus_that_torch_cannot_use_are_one_error(start_run, tmp_path, env, cause):
    status, output = start_run(ALL_GPUS | env).finish()
    assert (status, output.count(cause)) == (2, 1), output
    assert "CUDA_VISIBLE_DEVICES= " in output and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_hiding_them_asks_for_the_cpu(start_run):
    status, output = start_run({"CUDA_VISIBLE_DEVICES": "", "NVML_STATUS": 18}).finish()
    assert status == 0 and "Done" in output, output


@pytest.mark.slow
def test_one_nodes_unusable_gpus_end_every_node_with_one_message(start_run):
    variables = rank_variables(4, per_node=2)
    statuses, output = finish_all(
        [start_run(env | (ALL_GPUS if env["RANK"] > 1 else {})) for env in variables]
    )
    assert (statuses, output.count("This node shows 4 GPUs")) == ([2] * 4, 2), output


@pytest.mark.parametrize(("cuda", "cause"), [(None, "built without CUDA"), ("13.0", "CUDA 13.0.*too old")])
def test_the_cause_is_named(monkeypatch, cuda, cause):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(ranks, "_installed_gpus", lambda: 1)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    with pytest.raises(UserError, match=cause):
        choose_device()


SRUN = {"SHARDTRAIN_SRUN": "1", "SLURM_LOCALID": "3"}


@pytest.mark.parametrize(
    ("env", "shown", "index"),
    [
        ({"RANK": "4", "LOCAL_RANK": "0", "WORLD_SIZE": "8"}, 4, 0),
        ({"LOCAL_RANK": "3"}, 1, None),
        (SRUN | {"SLURM_GPUS_ON_NODE": "4"}, 4, 3),
        (SRUN | {"SLURM_GPUS_ON_NODE": "4"}, 1, 0),
        (SRUN | {"SLURM_GPUS_ON_NODE": "1"}, 1, None),
        (SRUN, 2, None),
    ],
)
def test_the_device_follows_the_local_rank_and_slurms_binding(monkeypatch, env, shown, index):
    monkeypatch.setattr(os, "environ", env)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: shown)
    if index is None:
        with pytest.raises(UserError, match="Local rank 3 has no GPU"):
            choose_device()
    else:
        assert choose_device() == torch.device("cuda", index)


@pytest.mark.parametrize(
    "chosen",
    [{}, {"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": "1"}]
    + [{name: "max_split_size_mb:128"} for name in ALLOCATOR_VARIABLES],
)
def test_segments_are_expandable_unless_the_user_has_chosen(monkeypatch, chosen):
    applied = []
    monkeypatch.setattr(os, "environ", dict(chosen))
    monkeypatch.setattr(platform, "release", lambda: "6.8.0-generic")
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", applied.append)
    use_expandable_segments()
    assert applied == ([] if chosen else ["expandable_segments:True"])
    assert os.environ == (chosen or {"PYTORCH_ALLOC_CONF": "expandable_segments:True"})


@pytest.mark.slow
def test_a_rank_may_open_as_many_files_as_the_system_allows():
    assert Forked(mishaps.print_open_files_limit).finish() == (0, "(900, 900)\n")
