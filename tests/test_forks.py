"""Every kind of process that we fork survives a collection, though its parent's garbage owns threads."""

import gc
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch.distributed as dist

from shardtrain.data.loading.workers import WorkerJob, Workers
from shardtrain.data.preparing import pieces
from shardtrain.preflight.fork import in_a_fork
from tests.data.support import REPOSITORY, config_of


def collect():
    """Returns the process's id. Threads, such as a store's requests, reuse the stacks of the parent's."""
    signal.alarm(20)
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(time.sleep, [0.05] * 16))
    assert gc.isenabled()
    gc.collect()
    return os.getpid()


class Collecting(WorkerJob):
    dataset = None

    def __getitem__(self, request):
        return collect()


def in_a_loading_worker():
    return list(Workers(1).run(Collecting(), [0], ahead=1))


def in_preparing_workers():
    def build(writer, advance):
        writer.append("process", np.array([collect()]))
        return {}

    pieces.MOST_WORKERS.set(2)
    work = [pieces.Piece([number], 2**20, build) for number in range(2)]
    return [entry.arrays["process"][0] for entry in pieces.prepared(config_of(), "text", work, "Working")]


def in_a_check():
    return [in_a_fork(collect)]


def beside_a_dead_process_group(work):
    gc.set_threshold(0)  # so it stays, as it may by chance
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    cycle = [dist.group.WORLD]
    cycle.append(cycle)
    dist.destroy_process_group()
    del cycle
    processes = work()
    assert processes and all(process not in (None, os.getpid()) for process in processes)
    assert gc.isenabled()


@pytest.mark.parametrize("work", ["in_a_loading_worker", "in_preparing_workers", "in_a_check"])
def test_a_fork_leaves_its_parents_garbage_alone(work, warm, tmp_path):
    # A new process for each, since the guard of one would cover the others.
    env = os.environ | warm | {"XDG_CACHE_HOME": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(
        [sys.executable, "-m", "tests.test_forks", work], cwd=REPOSITORY, env=env, check=True, timeout=120
    )


if __name__ == "__main__":
    beside_a_dead_process_group(globals()[sys.argv[1]])
