"""Spares the imports of commands that start Python themselves: a shell, a launcher, a benchmark.

    with warm_python() as env:
        finish(start("bash", "-c", "shardtrain run recipe.yaml --nproc 2", env=env))

Each `python -m MODULE` or `python SCRIPT` under that environment runs in a fork that has the engines, with
the same arguments, variables, folder, streams and network namespace. The fork is no child of the caller's, so
this is not for tests of signals, of orphans or of what an import does.
"""

import atexit
import ctypes
import json
import os
import runpy
import socket
import socketserver
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from multiprocessing.reduction import DupFd
from pathlib import Path

from tests.support.fork_server import ENGINES, ROOT, begin_afresh, fork

_STARTUP = Path(__file__).with_name("startup")
_ONE_AT_A_TIME = threading.Lock()  # starting a process collects the statuses of all the others


@contextmanager
def warm_python(only_ranks=False):
    """Yields the variables to add to a command's environment."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socketserver.ThreadingUnixStreamServer(f"{folder}/socket", _Handover) as server,
    ):
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield {
                "PYTHONPATH": f"{_STARTUP}{os.pathsep}{ROOT}",
                "WARM_PYTHON": server.server_address,
                "WARM_PYTHON_ONLY_RANKS": "1" if only_ranks else "",
            }
        finally:
            server.shutdown()


class _Handover(socketserver.StreamRequestHandler):
    def handle(self):
        _, streams, _, _ = socket.recv_fds(self.request, 1, 4)
        arguments, env, cwd = json.loads(self.rfile.readline())
        # Without this folder, the variables choose the same server as in any other test.
        paths = [path for path in env["PYTHONPATH"].split(os.pathsep) if path != str(_STARTUP)]
        of_server = env | {"PYTHONPATH": os.pathsep.join(dict.fromkeys(paths))}
        sent = [_Sent(stream) for stream in streams]
        with _ONE_AT_A_TIME:
            process = fork(_run, (sent[:3], sent[3], arguments, env, cwd), ENGINES, of_server)
        for stream in streams:
            os.close(stream)
        with suppress(ConnectionError):
            self.wfile.write(b"%d\n" % process.pid)
        has_ended = process.sentinel in wait([process.sentinel, self.request])
        with _ONE_AT_A_TIME:
            if not has_ended:  # its stand-in was killed
                process.kill()
            process.join()
        with suppress(ConnectionError):
            self.wfile.write(b"%d\n" % process.exitcode)


class _Sent:
    """A file descriptor that arrives in the fork."""

    def __init__(self, descriptor):
        self._descriptor = descriptor

    def __reduce__(self):
        return _received, (DupFd(self._descriptor),)


def _received(duplicate):
    return duplicate.detach()


def _run(streams, network, arguments, env, cwd):
    if not os.path.samestat(os.fstat(network), Path("/proc/self/ns/net").stat()):
        assert ctypes.CDLL(None).setns(network, 0) == 0
    begin_afresh(env, cwd, dict(enumerate(streams)))
    try:
        if arguments[0] == "-m":
            sys.argv, sys.path[:0] = arguments[1:], [cwd]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv, sys.path[:0] = arguments, [str(Path(arguments[0]).parent)]
            runpy.run_path(arguments[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # a forked process would skip them
