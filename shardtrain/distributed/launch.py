"""`--nproc`: this node's ranks, as processes of torch's elastic launcher, and restarting them."""

import logging
import math
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from types import FrameType
from uuid import uuid4

import psutil
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from shardtrain.config.ranks import Cluster
from shardtrain.distributed import STOP_SIGNALS, stopped_in_set_up
from shardtrain.distributed.device import cuda_is_usable, raise_open_files_limit
from shardtrain.distributed.launcher_watch import LAUNCHER_PID
from shardtrain.distributed.rendezvous import LOOPBACK, serve_store
from shardtrain.errors import RunError, Stopped, UserError
from shardtrain.terminal import log, report_failure


def launch(arguments: Sequence[str], cluster: Cluster, max_restarts: int = 0) -> int:
    """Run `shardtrain ARGUMENTS` on each of this node's ranks, and return the job's exit status."""
    if cluster.nodes == 1:  # with more, it is for the ranks to find out, who can tell the other nodes
        cuda_is_usable()
        cluster = replace(cluster, host=LOOPBACK)
    raise_open_files_limit()
    store = serve_store(cluster.host, cluster.port) if cluster.node_rank == 0 else None
    cluster, launch_id = replace(cluster, port=cluster.port if store is None else store.port), uuid4().hex
    for attempt in range(max_restarts + 1):
        if attempt:
            log.warning(f"Restarting from the last checkpoint ({attempt} of {max_restarts}).")
        node = Node(arguments, cluster, attempt, launch_id)
        status = node.wait(math.inf)
        if node.told_to_stop or status in (0, UserError.exit_status, Stopped.exit_status):
            break
    assert status is not None
    return status


class Node:
    def __init__(self, arguments: Sequence[str], cluster: Cluster, attempt: int, launch_id: str) -> None:
        """Start `shardtrain ARGUMENTS` on each rank. `launch_id` is the same for all nodes and attempts."""
        logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # the ranks say what failed
        self._first_rank = cluster.node_rank * cluster.ranks_per_node
        self._attempt = attempt
        self._signals: set[int] = set()
        self.told_to_stop = False
        shared = {
            "WORLD_SIZE": cluster.nodes * cluster.ranks_per_node,
            "LOCAL_WORLD_SIZE": cluster.ranks_per_node,
            "MASTER_ADDR": cluster.host,
            "MASTER_PORT": cluster.port,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RESTART_COUNT": attempt,
            "SHARDTRAIN_LAUNCHER": launch_id,
            LAUNCHER_PID: os.getpid(),
            "SHARDTRAIN_LAUNCHED_AT": psutil.Process().create_time(),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", max(1, _cores() // cluster.ranks_per_node)),
        }
        variables = {name: str(value) for name, value in shared.items()}
        local_ranks = range(cluster.ranks_per_node)
        self._ranks = start_processes(
            "shardtrain",
            sys.executable,
            args=dict.fromkeys(local_ranks, ("-u", "-m", "shardtrain", *arguments)),
            envs={
                rank: variables | {"RANK": str(self._first_rank + rank), "LOCAL_RANK": str(rank)}
                for rank in local_ranks
            },
            logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
        )
        # The launcher's own handlers would kill the ranks after a grace period; ours leave them time to save.
        for number in (*STOP_SIGNALS, signal.SIGQUIT, signal.SIGHUP):
            signal.signal(number, self._forward)

    def send(self, number: int) -> None:
        self._signals.add(number)
        for pid in self._ranks.pids().values():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def wait(self, seconds: float) -> int | None:
        """The ranks' exit status, if they end within this time."""
        if (result := self._ranks.wait(seconds, period=0.05)) is None:
            return None
        if not result.failures:
            return 0
        rank, failure = next(iter(result.failures.items()))  # the first to fail
        status = failure.exitcode
        if self.told_to_stop and status == -signal.SIGINT:
            return 128 + signal.SIGINT
        if self.told_to_stop and -status in STOP_SIGNALS:  # a rank that trains would have caught it
            if self._attempt:
                name = signal.Signals(-status).name
                raise Stopped(f"{name} came while the ranks were starting again. The same command resumes.")
            raise RunError(stopped_in_set_up(-status))
        if status < 0 and (self.told_to_stop or -status not in self._signals):
            report_failure(f"Rank {self._first_rank + rank} was killed by {signal.Signals(-status).name}.")
        return max(status, 1)

    def _forward(self, number: int, _frame: FrameType | None) -> None:
        self.told_to_stop = True
        self.send(signal.SIGTERM if number == signal.SIGHUP else number)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
