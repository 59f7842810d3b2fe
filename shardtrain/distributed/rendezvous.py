"""Joining a job that any launcher started.

A job's sockets have no authentication, so on one machine they stay on loopback.
"""

import os
import re
import socket
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from itertools import groupby

import torch
import torch.distributed as dist

from shardtrain.config.ranks import is_launched, local_rank
from shardtrain.distributed import recovery
from shardtrain.distributed.device import choose_device, raise_open_files_limit, use_expandable_segments
from shardtrain.distributed.flight_recorder import forget_dump_signal
from shardtrain.distributed.world import World
from shardtrain.errors import RunError, UserError
from shardtrain.terminal import printable

REMINDER_INTERVAL_S = 10.0
LOOPBACK = "127.0.0.1"


def restart_count() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def join_world(timeout_s: float) -> World:
    """Wait for every rank and start the default process group."""
    rank, size = (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if is_launched() else (0, 1)
    raise_open_files_limit()
    store = _connect(rank, size, timeout_s) if size > 1 else dist.HashStore()
    if not _is_one_node(size) and not is_loopback(os.environ["MASTER_ADDR"]):
        store.set("several-machines", "")
    device = _arrive(store, rank, size, timeout_s) if size > 1 else choose_device()
    if not store.check(["several-machines"]):
        keep_collectives_on_loopback()
    if device.type == "cuda":
        use_expandable_segments()
        torch.cuda.set_device(device)
        os.environ["LOCAL_RANK"] = str(device.index)  # DeepSpeed takes it for the device's number
    # This has to outlast the slowest set-up or save. The watchdog shortens it while steps are expected.
    timeout = timedelta(seconds=max(2 * timeout_s, 24 * 3600))
    # Host tensors (flags, offloaded shards) go through gloo, and so never wait for the GPU.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    return World(rank, size, device, store, timeout)


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-2, 5`."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda x: x[1] - x[0])]
    names = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank {names}" if len(ordered) == 1 else f"ranks {names}"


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


class Pulse:
    """Each of some processes listens to the next one, through the store."""

    def __init__(self, store: dist.Store, index: int, size: int) -> None:
        self._store, self._index, self.next = store, index, (index + 1) % size
        self._beats, self._beat_at = 0, time.monotonic()

    def beat(self) -> float:
        """Returns for how many seconds the next one has been silent."""
        self._store.add(f"beats/{self._index}", 1)
        if (beats := self._store.add(f"beats/{self.next}", 0)) != self._beats:
            self._beats, self._beat_at = beats, time.monotonic()
        return time.monotonic() - self._beat_at


def _is_one_node(size: int) -> bool:
    return size == 1 or str(size) == os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("LOCAL_SIZE"))


def _connect(rank: int, size: int, timeout_s: float) -> dist.Store:
    try:
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    except KeyError as error:
        raise UserError(f"WORLD_SIZE is {size} but {error} is not set. Use --nproc or a launcher.") from None
    is_launchers = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if _is_one_node(size) and not is_launchers:
        host = LOOPBACK
    if rank == 0 and not is_launchers:
        store = serve_store(host, port, timeout_s)
    else:
        _wait_for_host(host, port, timeout_s)
        store = dist.TCPStore(host, port, timeout=timedelta(seconds=timeout_s))
    forget_dump_signal(store)
    # A launcher's store outlives a restart and a recovery, and with it the addresses of the ranks that died.
    # It also outlives each call of `shardtrain.run` in a script that the launcher has started.
    prefix = f"attempt-{restart_count()}{os.environ.get('SHARDTRAIN_CALL', '')}-{len(recovery.findings())}"
    return dist.PrefixStore(prefix, store) if is_launchers else store


def _wait_for_host(host: str, port: int, timeout_s: float) -> None:
    patience = _Patience(timeout_s, speaks=local_rank() == 0)
    while True:
        try:
            socket.create_connection((host, port), timeout=REMINDER_INTERVAL_S).close()
            return
        except OSError as error:
            patience.wait(f"the first node at {host}:{port} ({error})")


def _arrive(store: dist.Store, rank: int, size: int, timeout_s: float) -> torch.device:
    """Returns this rank's device. If any rank has none, all end, and one on each node says why."""
    try:
        device = choose_device()
    except UserError as error:
        store.compare_set("refusal", "", f"On {socket.gethostname()}: {error}")
    _wait_for_ranks(store, "arrived", rank, size, timeout_s)
    if not store.check(["refusal"]):
        return device
    if local_rank() == 0:
        print(printable(store.get("refusal").decode()), file=sys.stderr, flush=True)
    # The first rank to exit gets the others killed, and may take the store with it.
    with suppress(dist.DistError):
        _wait_for_ranks(store, "refused", rank, size, timeout_s)
    time.sleep(1)  # for the others' last look at the store, whose loss torch reports with a stack trace
    raise UserError


def _wait_for_ranks(store: dist.Store, key: str, rank: int, size: int, timeout_s: float) -> None:
    store.append(key, f"{rank} ")  # type: ignore[attr-defined]  # torch's stubs lack it
    patience = _Patience(timeout_s, speaks=local_rank() == 0)
    while missing := set(range(size)) - set(map(int, store.get(key).split())):
        patience.wait(f"{name_ranks(missing)} of {size}")


class _Patience:
    """Polling that says for whom it waits, and gives up."""

    def __init__(self, timeout_s: float, speaks: bool) -> None:
        self._started = time.monotonic()
        self._timeout_s = timeout_s
        self._next_reminder_s = REMINDER_INTERVAL_S if speaks else float("inf")

    def wait(self, whom: str) -> None:
        waited_s = time.monotonic() - self._started
        if waited_s > self._timeout_s:
            raise RunError(f"Gave up waiting for {whom} after {waited_s:.0f} s (backend.timeout_s).")
        if waited_s > self._next_reminder_s:
            print(f"Waiting for {whom}, for {waited_s:.0f} s so far.", file=sys.stderr, flush=True)
            self._next_reminder_s += REMINDER_INTERVAL_S
        time.sleep(min(0.01 + waited_s / 20, 1.0))
