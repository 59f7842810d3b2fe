"""`--nproc`: start this node's ranks through torch's elastic process launcher, and restart them."""

import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from shardtrain.config.ranks import Cluster
from shardtrain.distributed import STOP_SIGNALS, stopped_in_set_up
from shardtrain.distributed.device import cuda_is_usable, raise_open_files_limit
from shardtrain.errors import RunError, Stopped, UserError
from shardtrain.terminal import log


def launch(arguments: Sequence[str], cluster: Cluster, max_restarts: int = 0) -> int:
    """Run `shardtrain ARGUMENTS` on each of this node's ranks, and return the job's exit status."""
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # the ranks say what failed
    if cluster.nodes == 1:  # with more, it is for the ranks to find out, who can tell the other nodes
        cuda_is_usable()
    raise_open_files_limit()
    store = _host_store(cluster) if cluster.node_rank == 0 else None
    port = cluster.port if store is None else store.port
    for attempt in range(max_restarts + 1):
        if attempt:
            log.warning(f"Restarting from the last checkpoint ({attempt} of {max_restarts}).")
        status, told_to_stop = _run_ranks(arguments, cluster, port, attempt)
        if told_to_stop or status in (0, UserError.exit_status, Stopped.exit_status):
            break
    return status


def _host_store(cluster: Cluster) -> dist.TCPStore:
    try:
        return dist.TCPStore(cluster.host, cluster.port, is_master=True, wait_for_workers=False)
    except dist.DistError as error:
        raise RunError(f"Cannot listen on {cluster.host}:{cluster.port}: {error}") from error


def _run_ranks(arguments: Sequence[str], cluster: Cluster, port: int, attempt: int) -> tuple[int, bool]:
    local_ranks = range(cluster.ranks_per_node)
    first_rank = cluster.node_rank * cluster.ranks_per_node
    shared = {
        "WORLD_SIZE": cluster.nodes * cluster.ranks_per_node,
        "LOCAL_WORLD_SIZE": cluster.ranks_per_node,
        "MASTER_ADDR": cluster.host,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RESTART_COUNT": attempt,
        "SHARDTRAIN_LAUNCHER": 1,
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", max(1, _cores() // cluster.ranks_per_node)),
    }
    environments = {rank: shared | {"RANK": first_rank + rank, "LOCAL_RANK": rank} for rank in local_ranks}
    ranks = start_processes(
        "shardtrain",
        sys.executable,
        args=dict.fromkeys(local_ranks, ("-u", "-m", "shardtrain", *arguments)),
        envs={rank: {key: str(value) for key, value in env.items()} for rank, env in environments.items()},
        logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
    )
    stop_requested = False

    # The launcher's own handlers would kill the ranks after a grace period; ours leave them time to save.
    def forward(number: int, _frame: FrameType | None) -> None:
        nonlocal stop_requested
        stop_requested = True
        for pid in ranks.pids().values():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    for number in (*STOP_SIGNALS, signal.SIGQUIT):
        signal.signal(number, forward)
    signal.signal(signal.SIGHUP, lambda _, frame: forward(signal.SIGTERM, frame))

    result = ranks.wait(period=0.05)
    assert result is not None
    statuses = {first_rank + rank: failure.exitcode for rank, failure in result.failures.items()}
    if not statuses:
        return 0, stop_requested
    rank, status = next(iter(statuses.items()))  # the first to fail
    if stop_requested and status == -signal.SIGINT:
        return 128 + signal.SIGINT, True
    if stop_requested and -status in STOP_SIGNALS:  # a rank that trains would have caught it
        raise RunError(stopped_in_set_up(-status))
    if status < 0:
        log.error(f"Rank {rank} was killed by {signal.Signals(-status).name}.")
    return max(status, 1), stop_requested


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
