"""Ending all ranks together, with one message, when one of them fails, dies or stalls.

Ranks that are stuck in a collective cannot be reached by another one, so all of this goes through the
rendezvous store, from a thread on each rank.
"""

import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any, NoReturn

import psutil
import torch.distributed as dist

from shardtrain.config.ranks import local_rank
from shardtrain.distributed import flight_recorder
from shardtrain.distributed.launcher_watch import is_alive
from shardtrain.distributed.recovery import Recoverable, Restart
from shardtrain.distributed.rendezvous import Pulse, name_ranks
from shardtrain.distributed.world import World
from shardtrain.errors import ShardtrainError
from shardtrain.redaction import redact
from shardtrain.terminal import printable, report_failure

POLL_INTERVAL_S = 0.5
ANSWER_TIMEOUT_S = 3.0
_LOST_CONTACT = "Lost contact with rank 0 or its launcher."
_WAITING_IN = tuple(f"{os.sep}torch{os.sep}{name}{os.sep}" for name in ("distributed", "autograd", "cuda"))


@dataclass(frozen=True)
class RankProgress:
    """How far a rank's main thread has come."""

    collectives: dict[str, int]
    ticks: int
    idle_s: float  # since its last tick
    in_torch: bool  # in a part of torch that waits for other ranks
    host: str
    line: str

    @classmethod
    def here(cls, ticks: int, idle_s: float, activity: str | None = None) -> "RankProgress":
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        code = frame.f_code
        in_torch = any(folder in code.co_filename for folder in _WAITING_IN)
        line = f"{code.co_name} ({code.co_filename}:{frame.f_lineno})"
        line = f"{activity}, in {line}" if activity else line
        return cls(flight_recorder.issued_collectives(), ticks, idle_s, in_torch, socket.gethostname(), line)


def name_the_stalled(positions: Mapping[int, RankProgress]) -> str:
    """A rank that has issued a collective which another has not is waiting, wherever its thread is.

    On a GPU that is in no collective, but in the next copy to the host.
    """
    fewest: dict[str, int] = {}
    for position in positions.values():
        for group, count in position.collectives.items():
            fewest[group] = min(count, fewest.get(group, count))

    def progress(position: RankProgress) -> tuple[bool, bool, int]:
        ahead = any(count > fewest[group] for group, count in position.collectives.items())
        return ahead, position.in_torch, position.ticks

    least = min(map(progress, positions.values()))
    stalled = sorted(rank for rank, position in positions.items() if progress(position) == least)
    first = positions[stalled[0]]
    if len(stalled) == len(positions):
        return (
            "No rank is behind the others, so all are slow, or a GPU or the network is stuck. "
            f"Rank {stalled[0]} is in {first.line}."
        )
    also = f" As far behind: {name_ranks(stalled[1:])}." if stalled[1:] else ""
    return f"Rank {stalled[0]} is stalled on {first.host}, in {first.line}.{also}"


class Watchdog:
    def __init__(self, world: World, timeout_s: float, restart: Restart | None = None) -> None:
        self._world, self._timeout_s, self._restart = world, timeout_s, restart
        self._ticks, self._ticked_at = -1, time.monotonic()
        self._stall_timeout_s: float | None = None
        # A connection of its own, since the main thread may be blocked on the other one.
        self._store = dist.PrefixStore("watchdog", world.store.clone())  # type: ignore[attr-defined]
        self._pulse = Pulse(self._store, world.rank, world.size)
        self._grandparent = _deepspeed_runner()
        self._exiting = threading.Lock()
        self._dismissed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def dismiss(self) -> None:
        """Stop watching, once every rank has come to the same end."""
        self._world.everyone.barrier()
        self._dismissed.set()
        self._thread.join()
        self._world.everyone.barrier()  # the first rank may host the store that the others were polling

    def fail(self, error: BaseException) -> NoReturn:
        """End the job because this rank raised `error`."""
        if isinstance(error, ShardtrainError):
            status, message = error.exit_status, str(error)
        else:
            trace = "".join(traceback.format_exception(error)).rstrip()
            status, message = 1, f"{trace}\nRank {self._world.rank} failed."
        try:
            if isinstance(error, Recoverable) and self._restart:
                self._end_job(status, error.announcement, finding=error.finding)
            # A broken collective is only the echo of another rank's death.
            if not isinstance(error, ShardtrainError):
                message = self._name_the_silent(self._call_roll()) or message
            self._end_job(status, message)
        except dist.DistError:
            is_an_echo = isinstance(error, RuntimeError) and not isinstance(error, ShardtrainError)
            self._exit(status, _LOST_CONTACT if is_an_echo else message)

    def _watch(self) -> None:
        try:
            while not self._dismissed.wait(POLL_INTERVAL_S):
                self._follow_deepspeed()
                if self._store.check(["verdict"]):
                    self._obey_verdict()
                if self._store.check(["roll-call"]):
                    self._answer()
                self._check_pulse()
                self._check_progress()
        except dist.DistError:
            self._exit(1, _LOST_CONTACT if local_rank() == 0 else "")

    def _check_progress(self) -> None:
        timeout_s = self._world.stall_timeout_s
        if timeout_s != self._stall_timeout_s:
            self._stall_timeout_s, self._ticked_at = timeout_s, time.monotonic()
            flight_recorder.set_nccl_timeout(
                self._world.collective_timeout if timeout_s is None else timedelta(seconds=timeout_s)
            )
        if self._ticks != self._world.ticks or timeout_s is None or self._world.size == 1:
            self._ticks, self._ticked_at = self._world.ticks, time.monotonic()
        elif time.monotonic() - self._ticked_at > timeout_s:
            self._end_stalled_job(timeout_s)

    def _end_stalled_job(self, timeout_s: float) -> NoReturn:
        positions = self._call_roll()
        culprit = self._name_the_silent(positions) or name_the_stalled(positions)
        message, linger_s = f"No progress for {timeout_s:g} s (backend.timeout_s). {culprit}", 0.0
        if flight_recorder.nccl_backends():
            # NCCL's clock starts with the collective, and so later than that of the rank which never came.
            idle_s = min(position.idle_s for position in positions.values())
            linger_s = max(0.0, timeout_s - idle_s) + flight_recorder.DUMP_TIME_S
            message += f"\nWaiting {linger_s:.0f} s for NCCL to time out and dump its flight recorder."
        self._end_job(1, message, linger_s)

    def _check_pulse(self) -> None:
        """It finds a death also while no step is expected."""
        if self._pulse.beat() <= (timeout_s := self._timeout_s):
            return
        if self._stall_timeout_s is not None:
            self._end_stalled_job(timeout_s)
        silent = self._pulse.next
        self._end_job(1, f"No sign of rank {silent} for {timeout_s:g} s (backend.timeout_s): dead or frozen.")

    def _follow_deepspeed(self) -> None:
        if self._grandparent is not None and not is_alive(self._grandparent.pid):
            self._grandparent = None
            os.kill(os.getpid(), signal.SIGTERM)

    def _answer(self) -> None:
        position = RankProgress.here(
            self._world.ticks, time.monotonic() - self._ticked_at, self._world.activity
        )
        self._store.set(f"answer/{self._world.rank}", json.dumps(asdict(position)))

    def _call_roll(self) -> dict[int, RankProgress]:
        self._store.set("roll-call", "")
        self._answer()
        keys = {rank: f"answer/{rank}" for rank in range(self._world.size)}
        _wait_until(lambda: self._store.check(list(keys.values())) or self._store.check(["verdict"]))
        return {
            rank: RankProgress(**json.loads(self._store.get(key)))
            for rank, key in keys.items()
            if self._store.check([key])
        }

    def _name_the_silent(self, answers: dict[int, RankProgress]) -> str | None:
        silent = set(range(self._world.size)) - set(answers)
        return f"No answer from {name_ranks(silent)}: dead or frozen." if silent else None

    def _end_job(self, status: int, message: str, linger_s: float = 0.0, finding: Any = None) -> NoReturn:
        verdict = json.dumps([status, redact(message), linger_s, finding])
        self._store.compare_set("verdict", "", verdict)  # the first one stands
        self._obey_verdict()

    def _obey_verdict(self) -> NoReturn:
        self._exiting.acquire()  # never released: this rank's other thread must not speak too
        status, message, linger_s, finding = json.loads(self._store.get("verdict"))
        speaks = self._store.add(f"told/{self._world.rank - local_rank()}", 1) == 1  # once on each node
        restart = None if finding is None else self._restart
        if speaks and restart:
            print(printable(f"warning: {message}"), file=sys.stderr, flush=True)
        elif speaks:
            report_failure(message)
        time.sleep(linger_s)
        try:  # until all have heard: a rank that left sooner would look dead to the others
            self._store.add("heard", 1)
            patience_s = self._timeout_s if restart else ANSWER_TIMEOUT_S
            _wait_until(lambda: self._store.add("heard", 0) >= self._world.size, patience_s)
            if restart and self._world.is_first:  # which may host the store
                time.sleep(POLL_INTERVAL_S)
        finally:
            if restart:
                restart(finding)
            self._exit(status, "")

    @staticmethod
    def _exit(status: int, message: str) -> NoReturn:
        if message:
            report_failure(message)
        try:
            sys.stdout.flush()
        finally:
            os._exit(status)  # a normal exit would wait for collectives that will never finish


def _deepspeed_runner() -> psutil.Process | None:
    """`deepspeed` starts a second launcher, which outlives it and passes no signal on."""
    if "CROSS_SIZE" not in os.environ:  # another parent, such as Slurm's, may not let us look at it
        return None
    parent = psutil.Process(os.getppid())
    return parent.parent() if "deepspeed.launcher.launch" in parent.cmdline() else None


def _wait_until(condition: Callable[[], bool], timeout_s: float = ANSWER_TIMEOUT_S) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
