"""What torch knows of the collectives under way. Its private names for that are used only here.

When a collective outlasts its group's timeout, NCCL makes every rank dump its recent collectives, and
aborts the process a minute later. torch has all of that switched on; only the timeout has to suit.
"""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

DUMP_TIME_S = 20.0  # ranks look for the signal every second, and torch allows a dump 15


def issued_collectives() -> dict[str, int]:
    """How many collectives this rank has issued in each of its groups, finished or not."""
    return {name: backend._get_sequence_number_for_group() for name, backend in _backends().items()}


def nccl_backends() -> list[Any]:
    return [backend for backend in _backends().values() if backend.name() == "nccl"]


def set_nccl_timeout(timeout: timedelta) -> None:
    """For the collectives issued from now on, in every group."""
    for backend in nccl_backends():
        backend.set_timeout(timeout)


def forget_dump_signal(store: dist.TCPStore) -> None:
    """NCCL writes it outside any prefix, so it would abort the ranks of the next attempt too."""
    store.delete_key("exception_dump")


def _backends() -> dict[str, Any]:
    backends = {
        f"{name}/{device.type}": group._get_backend(device)
        for group, name in list(dist.distributed_c10d._world.pg_names.items())
        for device in group._device_types
    }
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps them.
    return {name: getattr(backend, "wrapped_pg", backend) for name, backend in backends.items()}
