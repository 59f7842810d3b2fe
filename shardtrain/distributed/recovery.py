"""Starting every rank afresh, in place, after one has run out of memory.

The others are then stuck in a collective, and only a new process image frees them and their GPUs. A rank
keeps its process id and its streams, so no launcher notices.
"""

import json
import os
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn
from uuid import uuid4

import psutil

from shardtrain.distributed import STOP_SIGNALS
from shardtrain.distributed.launcher_watch import LAUNCHER_PID
from shardtrain.errors import RunError

_FINDINGS, _COMMAND_ID, _STOP = "SHARDTRAIN_RECOVERIES", "SHARDTRAIN_COMMAND_ID", "SHARDTRAIN_ASKED_TO_STOP"
_PROGRAMS = ("shardtrain.__main__", "shardtrain.cli.called")


class Recoverable(RunError):
    """A failure that the next attempt can avoid, given `finding`, which is JSON."""

    def __init__(self, message: str, announcement: str, finding: Any) -> None:
        """`announcement` takes the place of `message`, if there is to be a next attempt."""
        super().__init__(message)
        self.announcement, self.finding = announcement, finding


def findings() -> list[Any]:
    """One for each recovery that this command has been through."""
    return json.loads(os.environ.get(_FINDINGS, "[]"))


def command_id() -> str:
    """The same before and after a recovery, and for no other command."""
    return os.environ.get(_COMMAND_ID, "")


def remember_stop(*_signal: object) -> None:
    os.environ[_STOP] = command_id()


def was_asked_to_stop() -> bool:
    """In a step that then ran out of memory, or since."""
    return os.environ.get(_STOP) == command_id() and bool(findings())


def take_held_signals() -> None:
    """After a recovery. The run is under way, so a signal still asks it to save and stop."""
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, remember_stop)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


@dataclass(frozen=True)
class Restart:
    """How this process began. Joining a job and users' code both change that."""

    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    folder: Path = field(default_factory=Path.cwd)

    @classmethod
    def of_this_process(cls) -> "Restart | None":
        """None inside someone else's interpreter, which is not ours to replace."""
        module = getattr(sys.modules["__main__"].__spec__, "name", None)
        is_ours = module in _PROGRAMS or Path(sys.argv[0]).name == "shardtrain"
        if not is_ours or sys.orig_argv[1 - len(sys.argv) :] != sys.argv[1:]:
            return None
        if not findings():
            os.environ[_COMMAND_ID] = uuid4().hex
        return cls()

    def __call__(self, finding: Any) -> NoReturn:
        """From any thread."""
        for child in psutil.Process().children(recursive=True):  # loaders, which would never learn of it
            with suppress(psutil.Error):
                child.kill()
                child.wait(1)
        # Sockets, the run's lock and the GPU. Closing them now would abort the threads that use them.
        for descriptor in {int(entry.name) for entry in Path("/dev/fd").iterdir()} - {0, 1, 2}:
            with suppress(OSError):
                os.set_inheritable(descriptor, False)
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # they would kill the new image as it starts
        carried = {_FINDINGS: json.dumps([*findings(), finding])} | {
            name: os.environ[name] for name in (_STOP, LAUNCHER_PID) if name in os.environ
        }
        sys.stdout.flush()
        os.chdir(self.folder)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], self.environment | carried)
