"""Ranks forked from a server that has imported torch, which is most of what starting one costs."""

import multiprocessing
import os
import socket
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.fsdp", "pytest"])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def command_line(*arguments):
    from shardtrain.cli import main

    sys.argv = ["shardtrain", *map(str, arguments)]
    main()


class Forked:
    """`function(*arguments)` in a process of its own. The function must be in tests/support."""

    def __init__(self, function, *arguments, env=None, cwd=None):
        handle, self._output = tempfile.mkstemp()
        os.close(handle)
        root = str(Path(__file__).parents[2])
        env = os.environ | {"PYTHONPATH": root} | {name: str(value) for name, value in (env or {}).items()}
        self.process = _CONTEXT.Process(
            target=_main, args=(function, arguments, env, cwd or Path.cwd(), self._output)
        )
        self.process.start()

    def finish(self, timeout=120):
        """Returns the exit status and the output."""
        self.process.join(timeout)
        timed_out = self.process.is_alive()
        if timed_out:
            self.process.kill()
        output = Path(self._output).read_text()
        Path(self._output).unlink()
        assert not timed_out, f"timed out:\n{output}"
        return self.process.exitcode, output


def finish_all(processes):
    """Returns each one's exit status, and all that they printed."""
    try:
        statuses, outputs = zip(*(forked.finish() for forked in processes), strict=True)
    finally:
        for forked in processes:
            forked.process.kill()
    return list(statuses), "".join(outputs)


def rank_variables(size, per_node=None):
    """For each rank, what a launcher would set."""
    shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    per_node = per_node or size
    return [
        shared | {"RANK": rank, "LOCAL_RANK": rank % per_node, "LOCAL_WORLD_SIZE": per_node}
        for rank in range(size)
    ]


def on_ranks(size, function, *arguments, env=None):
    return finish_all([Forked(function, *arguments, env=own | (env or {})) for own in rank_variables(size)])


def _main(function, arguments, env, cwd, output):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    handle = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(handle, 1)
    os.dup2(handle, 2)
    function(*arguments)
