"""`--nproc` on a fixed number of nodes: start this node's ranks, and restart them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from uuid import uuid4

from shardtrain.config.ranks import Cluster
from shardtrain.distributed.device import cuda_is_usable, raise_open_files_limit
from shardtrain.distributed.listening import LOOPBACK, serve_store
from shardtrain.distributed.node import Node
from shardtrain.errors import Stopped, UserError
from shardtrain.terminal import log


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
