"""A lock on a remote folder, which outlasts its holder by half a minute at most.

A claimant writes `.lock/N-TOKEN`, with the next N, and then lists the folder: of two, at least one sees the
other and steps back. So the store needs no conditional writes, and no clocks have to agree. The holder keeps
rewriting its file. If it is cut off until another takes over, it finds the higher N before it writes.
"""

import random
import re
import shutil
import tempfile
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

from shardtrain.errors import RunError, ShardtrainError
from shardtrain.storage.path import RemotePath
from shardtrain.terminal import log

RENEW_EVERY_S = 5.0
EXPIRES_AFTER_S = 30.0
_RELEASED = b"released"
_CLAIM = re.compile(r"\d+-[0-9a-f]{32}")


class Lease:
    """As with a `FileLock`, `acquire` raises `Timeout` if the holder is still alive after `timeout`."""

    def __init__(self, folder: RemotePath, timeout: float) -> None:
        self._folder, self._timeout_s = folder, timeout
        self._released = threading.Event()
        self._renewing = threading.Thread(target=self._renew, name="lease", daemon=True)
        self.claim = ""  # the name of its file

    def acquire(self) -> None:
        while True:
            earlier = self._claims()
            number = max(map(_number, earlier), default=0)
            self._outwait([name for name in earlier if _number(name) == number])
            self.claim = f"{number + 1}-{uuid4().hex}"
            (self._folder / self.claim).write_bytes(b"0")
            if not any(_number(name) > number for name in self._claims() if name != self.claim):
                break
            (self._folder / self.claim).unlink()
            time.sleep(random.Random().random())
        scratch_of(self.claim).mkdir(0o700)
        self._alive = FileLock(_sign_of_life(self.claim))
        self._alive.acquire()
        self._renewing.start()
        for name in earlier:
            (self._folder / name).unlink()

    def require(self, claim: str) -> None:
        """Any process of the holder's job may ask."""
        claims = self._claims()
        if claims and (claim not in claims or max(map(_number, claims)) > _number(claim)):
            raise RunError(f"output_dir: another run has taken over {self._folder.parent}, so this one ends.")

    def release(self) -> None:
        """The file stays, since its number is what stops a holder that was overtaken earlier."""
        self._released.set()
        self._renewing.join(RENEW_EVERY_S)
        with suppress(ShardtrainError):  # then it expires
            (self._folder / self.claim).write_bytes(_RELEASED)
            shutil.rmtree(scratch_of(self.claim), ignore_errors=True)
        self._alive.release()

    def _claims(self) -> list[str]:
        return [file.name for file in self._folder.files() if _CLAIM.fullmatch(file.name)]

    def _outwait(self, claims: list[str]) -> None:
        started, seen = time.monotonic(), None
        while held := {name: content for name in claims if (content := self._held(name))}:
            waited_s = time.monotonic() - started
            if seen is None:
                log.info(
                    f"Waiting up to {EXPIRES_AFTER_S:g} s to see if a run still uses {self._folder.parent}."
                )
            elif not held.items() <= seen.items() and waited_s > self._timeout_s:
                raise Timeout(str(self._folder))
            elif waited_s > EXPIRES_AFTER_S:
                return
            seen = held
            time.sleep(RENEW_EVERY_S / 10)

    def _held(self, claim: str) -> bytes | None:
        """Its file's content, unless it is known to be over."""
        with suppress(OSError):  # as Timeout is
            if _sign_of_life(claim).exists():
                with FileLock(_sign_of_life(claim), timeout=0):
                    (self._folder / claim).write_bytes(_RELEASED)
                shutil.rmtree(scratch_of(claim), ignore_errors=True)
        with suppress(FileNotFoundError):
            return None if (content := (self._folder / claim).read_bytes()) == _RELEASED else content
        return None

    def _renew(self) -> None:
        for renewal in count(1):
            if self._released.wait(RENEW_EVERY_S):
                return
            with suppress(ShardtrainError):  # the run finds out when it next writes
                (self._folder / self.claim).write_bytes(b"%d" % renewal)


def scratch_of(claim: str) -> Path:
    """A local folder for the holder. If it is killed, the next one on this machine removes that."""
    return Path(tempfile.gettempdir(), f"shardtrain-{claim}")


def _sign_of_life(claim: str) -> Path:
    """The system unlocks it when the holder dies, so that a restart on the same machine does not wait."""
    return scratch_of(claim) / "alive"


def _number(claim: str) -> int:
    return int(claim.partition("-")[0])
