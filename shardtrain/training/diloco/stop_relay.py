"""Passing one replica's wish to stop on to the others, with no collective for a step to wait in."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import uuid4

import torch.distributed as dist

from shardtrain.distributed.mesh import Mesh
from shardtrain.training.stopping import StopRequest

POLL_INTERVAL_S = 0.5


class StopRelay:
    """The first rank of each replica watches a key of the rendezvous store, from a thread."""

    def __init__(self, mesh: Mesh, stop: StopRequest) -> None:
        self._store, self._stop = mesh.world.store, stop
        self._key = f"stop-{mesh.world.everyone.gather(uuid4().hex)[0]}"
        self._is_relay = mesh.dp_outer.size > 1 and mesh.in_step.index == 0

    def announce(self) -> None:
        if self._is_relay:
            self._store.set(self._key, "")

    @contextmanager
    def listening(self) -> Iterator[None]:
        done = threading.Event()
        thread = threading.Thread(target=self._listen, args=(done,), name="stop-relay", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
        thread.join()

    def _listen(self, done: threading.Event) -> None:
        if not self._is_relay:
            return
        with suppress(dist.DistError):  # the watchdog reports a store that is gone
            store = self._store.clone()  # type: ignore[attr-defined]  # the loop must not queue behind it
            while not self._stop.is_relayed and not done.wait(POLL_INTERVAL_S):
                self._stop.is_relayed = store.check([self._key])
