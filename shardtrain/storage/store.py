"""Requests to a remote file system, which are tried again until patience runs out."""

import errno
import os
import random
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache, partial
from math import inf
from typing import Any, TypeVar

from shardtrain.errors import RunError, UserError, first_line
from shardtrain.extras import install_command, require
from shardtrain.redaction import redact
from shardtrain.storage.urls import as_keys, without_queries
from shardtrain.terminal import log

T = TypeVar("T")
Chunks = Callable[[], Iterable[bytes | memoryview]]  # called again for each attempt

REQUESTS_AT_ONCE = 16
FIRST_PATIENCE_S = 30.0  # with a store that has never answered, whose address may well be wrong
LAST_PATIENCE_S = 5.0  # with one that has been given up on, while the run cleans up
_LONGEST_PAUSE_S = 5.0
_PATIENCE = "SHARDTRAIN_STORE_PATIENCE_S"  # in the environment, it reaches workers
_LASTING = (PermissionError, NotImplementedError, ImportError, TypeError, ValueError)


class StoreError(RunError):
    """The store failed for too long. It is no OSError, so that nothing takes it for a missing file."""


class Refused(UserError):
    """The store, or its client, would say no again."""


class _Failed(Exception):
    def __init__(self, cause: str, seconds: float) -> None:
        super().__init__(cause)
        self.seconds = seconds


def set_patience(seconds: float) -> None:
    os.environ[_PATIENCE] = str(seconds)


def concurrently(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """`map`, for work that waits on a store."""
    if len(items := list(items)) < 2:
        return [*map(function, items)]
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        return [*threads.map(function, items)]


def require_client(scheme: str) -> None:
    fsspec = require("fsspec", "storage")
    try:
        fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise UserError(
            f"fsspec knows no {scheme}://. Name a path, or a URL such as s3://BUCKET/KEY."
        ) from None
    except ImportError as error:
        advice = f"Install it with: {install_command('storage')}" if scheme == "s3" else first_line(error)
        raise UserError(f"{scheme}:// needs a package that is not installed. {advice}") from None


def store_at(scheme: str, host: str, login: str) -> "Store":
    return _store_of_process(os.getpid(), scheme, host, login)  # a client does not survive a fork


@cache
def _store_of_process(_pid: int, scheme: str, host: str, login: str) -> "Store":
    return Store(scheme, host, login)


class Store:
    """A bucket or a host. It never asks fsspec whether a file `exists`, which says no for any failure."""

    def __init__(self, scheme: str, host: str, login: str) -> None:
        require_client(scheme)
        from fsspec.core import url_to_fs

        self._name, self._most_patience_s, self._warned_at = f"{scheme}://{host}", FIRST_PATIENCE_S, -inf
        options = as_keys(login) if login and scheme in ("s3", "s3a") else {}
        self._root = self._name if options else f"{scheme}://{login}{host}"
        connect = partial(url_to_fs, self._root, use_listings_cache=False, skip_instance_cache=True)
        self.fs: Any = self.ask(self._name, lambda: connect(**options)[0])
        self._most_patience_s = FIRST_PATIENCE_S  # that may have taken no request

    def key(self, path: str) -> str:
        """What the file system calls it."""
        return self.fs._strip_protocol(f"{self._root}/{path}")

    def ask(
        self, url: str, request: Callable[[], T], check: Callable[[], None] | None = None, long: bool = False
    ) -> T:
        """`check` runs before each attempt. A `long` one is many requests, and has no limit of time."""

        def attempt(lost_s: float) -> T:
            if check:
                check()
            return self._once(url, request, -inf if long else lost_s)

        return self._persist(url, attempt)

    def upload(self, url: str, key: str, chunks: Chunks, check: Callable[[], None]) -> None:
        """The object appears whole or not at all."""

        def attempt(lost_s: float) -> None:
            once = partial(self._once, url, lost_s=lost_s)
            check()
            once(partial(self.make_parent, key))
            file: Any = once(partial(self.fs.open, key, "wb"))
            try:
                for chunk in chunks():
                    once(partial(file.write, chunk))
                check()
                once(file.close)
            except BaseException:
                with suppress(AttributeError):
                    file.closed = True  # or fsspec would commit the part that it has, when it is collected
                _in_background(file.discard)
                raise

        self._persist(url, attempt)

    def make_parent(self, key: str) -> None:
        if not self.fs.async_impl:  # object stores are. They have no folders, and would make a bucket
            self.fs.makedirs(key.rpartition("/")[0], exist_ok=True)

    @property
    def _patience_s(self) -> float:
        """Once one request has given up, so do those that are waiting."""
        return min(self._most_patience_s, float(os.environ.get(_PATIENCE, 300)))

    def _persist(self, url: str, attempt: Callable[[float], T]) -> T:
        lost_s, pause_s = 0.0, 0.1
        while True:
            try:
                return attempt(lost_s)
            except _Failed as failure:
                lost_s += failure.seconds
                if lost_s >= self._patience_s:
                    self._most_patience_s = LAST_PATIENCE_S
                    raise StoreError(
                        f"{url}: the store keeps failing: {failure}\n"
                        "Nothing that was complete is lost. Run the same command again when it is back."
                    ) from None
                if time.monotonic() > self._warned_at + 60:
                    self._warned_at = time.monotonic()
                    log.warning(f"{self._name}: {failure} Trying again for up to {self._patience_s:.0f} s.")
            time.sleep(waited_s := pause_s * random.Random().uniform(0.5, 1))  # not all ranks at once
            lost_s, pause_s = lost_s + waited_s, min(2 * pause_s, _LONGEST_PAUSE_S)

    def _once(self, url: str, request: Callable[[], T], lost_s: float) -> T:
        started, outcome = time.monotonic(), _in_background(request)
        while not wait([outcome], 1.0).done:
            if lost_s + time.monotonic() - started >= self._patience_s:
                raise _Failed("It does not answer.", inf)
        error = outcome.exception()
        if isinstance(error, FileNotFoundError) and _is_from_http(error.__cause__):
            error = error.__cause__
        elif error is None or isinstance(error, FileNotFoundError):
            self._most_patience_s = inf
            if error:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
            return outcome.result()
        assert isinstance(error, Exception)
        cause = redact(without_queries(first_line(error) or type(error).__name__)).rstrip(".") + "."
        if _is_lasting(error):
            raise Refused(f"{url}: {cause} Check the URL, the credentials and what they allow.") from None
        raise _Failed(cause, time.monotonic() - started) from None


def _in_background(request: Callable[[], T]) -> Future[T]:
    """In a thread that can be left behind: no client gives up on a server that has stopped reading."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(request())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def _is_from_http(cause: BaseException | None) -> bool:
    """fsspec's HTTP client reports any failure as a missing file."""
    is_http = type(cause).__module__.startswith("aiohttp") or isinstance(cause, TimeoutError)
    return is_http and getattr(cause, "status", None) != 404


def _is_lasting(error: Exception) -> bool:
    return (
        isinstance(error, _LASTING)
        or getattr(error, "status", None) in (400, 401, 403)
        or any(word in type(error).__name__ for word in ("Credential", "Profile", "Validation"))
    )
