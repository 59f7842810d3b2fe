"""Where a job listens. Its sockets have no authentication, so on one machine they stay on loopback."""

import os
import re
import socket
from datetime import timedelta

import torch.distributed as dist

from shardtrain.errors import RunError

LOOPBACK = "127.0.0.1"


def is_loopback(host: str) -> bool:
    """As it is written. A machine's own name may resolve to loopback there, and not on other nodes."""
    return bool(re.fullmatch(r"localhost|127(\.\d+){3}|::1", host))


def serve_store(host: str, port: int, timeout_s: float = 300.0) -> dist.TCPStore:
    """The rendezvous store. torch binds every interface whatever the host is, unless it is given a socket."""
    try:
        descriptor = None
        if is_loopback(host):
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            server = socket.create_server((host, port), family=family)
            port, descriptor = server.getsockname()[1], server.detach()
        return dist.TCPStore(
            host,
            port,
            is_master=True,
            timeout=timedelta(seconds=timeout_s),
            wait_for_workers=False,
            master_listen_fd=descriptor,
        )
    except (OSError, dist.DistError) as error:
        raise RunError(f"Cannot listen on {host}:{port}: {error}") from error


def keep_collectives_on_loopback() -> None:
    """Gloo and NCCL would each listen on the machine's outward address, even for a single rank."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, socket.if_indextoname(1))  # lo, or lo0
