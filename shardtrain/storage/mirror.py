"""A local folder whose files are copied to a remote one. A store cannot append, as logs do."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count, groupby
from math import inf
from pathlib import Path

from shardtrain.errors import ShardtrainError
from shardtrain.storage.operations import copy_file
from shardtrain.storage.path import is_remote
from shardtrain.storage.store import concurrently
from shardtrain.terminal import log

UPLOAD_EVERY_S = 30.0


class Mirror:
    """Of a local folder, it is that folder, and does nothing."""

    def __init__(self, folder: Path, local: Path | None = None) -> None:
        self._folder, self.local = folder, local or folder
        self._uploaded: dict[Path, tuple[int, int]] = {}
        self._unfetched: set[Path] = set()
        self._beside: dict[Path, Path] = {}  # where this run's file goes, for each of those that it writes
        self._lock = threading.Lock()

    def download(self, is_wanted: Callable[[str], bool], most_bytes: float = inf) -> None:
        """The files and folders with these names, which are to be continued, but for any that is larger.

        What is left in the store is never written over.
        """

        def fetch(name: Path) -> None:
            copy_file(self._folder / name, local := self.local / name)
            self._uploaded[local] = _stamp(local)

        if not is_remote(self._folder):
            return
        depth = len(self._folder.parts)
        for name, group in groupby(self._folder.files(), lambda file: file.parts[depth]):
            files = list(group) if is_wanted(name) else []
            if sum(file.stat().st_size for file in files) > most_bytes:
                log.warning(
                    f"{self._folder / name} is too large to fetch, so callbacks do not see it. "
                    "It stays as it is, and a new file of the same name is stored beside it, with a number."
                )
                self._unfetched.update(files)
                continue
            with self._lock:
                concurrently(fetch, (file.relative_to(self._folder) for file in files))

    def upload(self) -> None:
        """What has changed."""

        def send(local: Path) -> None:
            with suppress(FileNotFoundError):  # its writer has just renamed it
                if local.is_file() and (stamp := _stamp(local)) != self._uploaded.get(local):
                    copy_file(local, self._place_of(local))
                    self._uploaded[local] = stamp

        if is_remote(self._folder):
            with self._lock:
                concurrently(send, self.local.rglob("*"))

    @contextmanager
    def kept_current(self) -> Iterator[None]:
        closed = threading.Event()

        def keep_uploading() -> None:
            took_s = 0.0
            while not closed.wait(max(UPLOAD_EVERY_S, 20 * took_s)):  # a long run's log is large
                started, took_s = time.monotonic(), 0.0
                with suppress(ShardtrainError, OSError):  # the next checkpoint says so
                    self.upload()
                    took_s = time.monotonic() - started

        threading.Thread(target=keep_uploading, name="mirror", daemon=True).start()
        try:
            yield
        except Exception:
            with suppress(ShardtrainError, OSError):
                self.upload()
            raise
        else:
            self.upload()
        finally:
            closed.set()

    def _place_of(self, local: Path) -> Path:
        if (place := self._folder / local.relative_to(self.local)) in self._unfetched:
            if place not in self._beside:
                others = (place.with_name(f"{place.stem}.{number}{place.suffix}") for number in count(2))
                self._beside[place] = next(other for other in others if not other.exists())
            return self._beside[place]
        return place


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
