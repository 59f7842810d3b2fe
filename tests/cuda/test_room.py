"""Too little memory on the pretend device, for `verify` and for libraries; and the choice of a kernel."""

import json
import sys

import pytest
import torch.distributed as dist

from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import detect_ranks
from shardtrain.training.memory_advice import OutOfMemory, advise_on_memory
from tests.pretend_cuda import pretend_environment
from tests.support.ranks import TASKS, finish, recipe, start, write_recipe

# It fits in 20 MB only with its weights on the host: they and their gradients take 22.
DEEP = {
    "model": {"name": "gpt", "args": {"dim": 64, "layers": 56, "heads": 2}},
    "data": {"format": "text", "train": TASKS, "seq_len": 16, "workers": 0},
    "task": {"z_loss": 0.01},
    "batch": {"train_batch_size": 1, "micro_batch_size": 1},
    "backend": {"name": "fsdp", "precision": "fp32", "offload": "all", "activation_checkpointing": True},
    "optimizer": {"name": "sgd", "lr": 0.1},
    "train": {"steps": 2},
}
# Its logits alone take 34 MB, and the run never holds them whole.
WORDY = recipe(
    DEEP, model={"args": {"dim": 8, "layers": 1, "heads": 2, "vocab_size": 8192}}, data={"seq_len": 1024}
)


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("room")
    paths = [write_recipe(folder, content, name) for name, content in {"deep": DEEP, "wordy": WORDY}.items()]
    command = sys.executable, "-m", "tests.cuda.room_ranks", *paths
    status, output = finish(start(*command, env=pretend_environment(gpus=1, memory_mb=20)))
    assert status == 0, output
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


@pytest.mark.slow
@pytest.mark.parametrize(("case", "note"), [("deep", "weights on the host"), ("wordy", "ran on the CPU")])
def test_verify_fits_where_the_run_does(found, case, note):
    verdict, notes = found[case]
    assert verdict == "ok" and note in notes


@pytest.mark.slow
def test_the_quickest_flash_attention_that_is_installed_and_can_do_the_job_is_taken(found):
    assert found["flash"] == [None, "FA4", "FA3", None]


NCCL = "NCCL error, unhandled cuda error\nncclUnhandledCudaError: a call failed.\nLast error:\n"


@pytest.mark.parametrize(
    "error",
    [
        dist.DistBackendError(f"{NCCL}Cuda failure 2 'out of memory'"),
        dist.DistBackendError(f"{NCCL}Failed to CUDA calloc 10485760 bytes"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: out of memory"),
    ],
)
def test_a_librarys_shortage_is_running_out_of_memory(tmp_path, error):
    plan = plan_recipe(write_recipe(tmp_path, DEEP), [], detect_ranks(1))
    with pytest.raises(OutOfMemory) as raised, advise_on_memory(plan):
        raise error
    assert raised.value.reason == str(error).splitlines()[-1]
    with pytest.raises(dist.DistBackendError), advise_on_memory(plan):
        raise dist.DistBackendError(f"{NCCL}Cuda failure 1 'invalid argument'")
