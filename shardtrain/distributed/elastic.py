"""`--nnodes MIN:MAX`: a job whose nodes come and go.

torch's elastic rendezvous decides who is in each round. Its agent is not used: it leaves ranks 30 s to save
before a new node is taken in, and counts a lost node as a failure of the job.
"""

import json
import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from uuid import uuid4

import torch.distributed as dist
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import create_backend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import create_handler

from shardtrain.config.problems import counted
from shardtrain.config.ranks import Cluster
from shardtrain.distributed import STOP_SIGNALS
from shardtrain.distributed.device import raise_open_files_limit
from shardtrain.distributed.launch import Node
from shardtrain.distributed.rendezvous import Pulse
from shardtrain.errors import RunError, Stopped, UserError
from shardtrain.terminal import log

PULSE_S = 1
SILENCE_S = 15  # after which a node is taken for lost
LAST_CALL_S = 5  # how long a round with enough nodes waits for more

_LOST_STORE = (rendezvous.RendezvousError, dist.DistError)


@dataclass
class Member:
    """What a node brings to a round. All nodes draw the same conclusions from these."""

    name: str
    attempt: int = 0
    restarts: int = 0
    peers: list[str] = field(default_factory=list)  # in its last round
    failure: int | None = None  # its ranks' exit status, unless a change of the nodes explains it


def launch_elastic(arguments: Sequence[str], cluster: Cluster, max_restarts: int, timeout_s: float) -> int:
    """Take part in the job until it ends or this node is told to leave. Returns the exit status."""
    raise_open_files_limit()
    try:
        return _take_part(arguments, cluster, max_restarts, timeout_s)
    except rendezvous.RendezvousTimeoutError:
        raise RunError(
            f"Gave up waiting for a job of {cluster.min_nodes} to {cluster.nodes} nodes with room for this "
            f"one, after {timeout_s:g} s (backend.timeout_s)."
        ) from None
    except _LOST_STORE:
        raise RunError(
            f"No job answers at {cluster.host}:{cluster.port}: it has ended, or that node is lost. "
            "The same command on every node resumes it."
        ) from None


def _take_part(arguments: Sequence[str], cluster: Cluster, max_restarts: int, timeout_s: float) -> int:
    store, handler = _connect(cluster, timeout_s)
    launch_id = store.compare_set("launch", "", uuid4().hex).decode()
    # Before it joins, since that would stop the others.
    if (ranks := int(store.compare_set("nproc", "", str(cluster.ranks_per_node)))) != cluster.ranks_per_node:
        raise UserError(f"--nproc: each node of this job starts {ranks}, not {cluster.ranks_per_node}.")
    me = Member(uuid4().hex)
    while True:
        joined = handler.next_rendezvous()
        try:
            members = _meet(joined, me)
        except dist.DistStoreError:  # one was lost between the rendezvous and here
            continue
        names = [member.name for member in members]
        attempt, restarts = max(m.attempt for m in members), max(m.restarts for m in members)
        if failed := [m.failure for m in members if m.failure and set(m.peers) <= set(names)]:
            if (restarts := restarts + 1) > max_restarts:
                return _leave(failed[0])
            log.warning(f"Restarting from the last checkpoint ({restarts} of {max_restarts}).")
        log.info(f"{'Going on' if attempt else 'Starting'} with {counted(len(members), 'node')}.")

        place = replace(cluster, nodes=joined.world_size, node_rank=joined.rank)
        node = Node(arguments, place, attempt, launch_id)
        status, regroups = _supervise(node, joined, handler)
        is_over = status in (0, UserError.exit_status) or (status == Stopped.exit_status and not regroups)
        if is_over or node.told_to_stop:
            return _leave(status)
        me = Member(me.name, attempt + 1, restarts, names, None if regroups else status)
        for number in (*STOP_SIGNALS, signal.SIGQUIT, signal.SIGHUP):  # between rounds, nothing is unsaved
            signal.signal(number, signal.SIG_DFL)


def _connect(cluster: Cluster, timeout_s: float) -> tuple[dist.Store, rendezvous.RendezvousHandler]:
    """The first launcher on the endpoint's host serves the store."""
    host = f"[{cluster.host}]" if ":" in cluster.host else cluster.host
    parameters = rendezvous.RendezvousParameters(
        "c10d",
        f"{host}:{cluster.port}",
        "shardtrain",
        cluster.min_nodes or cluster.nodes,
        cluster.nodes,
        read_timeout=max(1, int(timeout_s)),
        join_timeout=max(2 * SILENCE_S, int(timeout_s)),
        last_call_timeout=LAST_CALL_S,
        keep_alive_interval=PULSE_S * 3,
        keep_alive_max_attempt=SILENCE_S // 3,
    )
    # With a second store, the old nodes keep its address to themselves, and a new one waits for it for ever.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    backend, store = create_backend(parameters)
    return store, create_handler(store, backend, parameters)


def _meet(joined: rendezvous.RendezvousInfo, me: Member) -> list[Member]:
    keys = [f"member/{rank}" for rank in range(joined.world_size)]
    joined.store.set(keys[joined.rank], json.dumps(asdict(me)))
    joined.store.wait(keys, timedelta(seconds=SILENCE_S))
    return [Member(**json.loads(joined.store.get(key))) for key in keys]


def _supervise(
    node: Node, joined: rendezvous.RendezvousInfo, handler: rendezvous.RendezvousHandler
) -> tuple[int, bool]:
    """Until the ranks end. Returns their exit status, and whether a change of the nodes ended them."""
    store, pulse, has_asked = joined.store, Pulse(joined.store, joined.rank, joined.world_size), False
    while (status := node.wait(PULSE_S)) is None:
        with suppress(*_LOST_STORE):  # the ranks notice that too, and end
            if pulse.beat() > SILENCE_S and not store.check([f"ended/{pulse.next}"]):
                store.set("lost", "")
            if store.check(["lost"]):  # the ranks would wait for it until backend.timeout_s
                store.set("regroup", "")
                node.send(signal.SIGKILL)
            elif not has_asked and (node.told_to_stop or handler.num_nodes_waiting()):
                log.info("The nodes are changing.")
                store.set("regroup", "")
                node.send(signal.SIGTERM)  # they save the step that they are in
                has_asked = True
    with suppress(*_LOST_STORE):
        store.set(f"ended/{joined.rank}", "")
        if node.told_to_stop:
            store.set("regroup", "")
        elif status == Stopped.exit_status and not has_asked:
            time.sleep(PULSE_S)  # for a node that is leaving to say so
        return status, store.check(["regroup"])
    return status, False


def _leave(status: int) -> int:
    """This node may serve the store, which the others read once more when their ranks end."""
    time.sleep(2 * PULSE_S)
    return status
