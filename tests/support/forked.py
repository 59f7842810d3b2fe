"""Functions and modules in forked processes, alone or as real gloo ranks."""

import os
import runpy
import socket
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist

from tests.support.fork_server import ENGINES, ROOT, TORCH, begin_afresh, fork


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def command_line(*arguments):
    from shardtrain.cli import main

    sys.argv = ["shardtrain", *map(str, arguments)]
    main()


def run_module(name, *arguments):
    """As `python -m` would."""
    sys.argv = [name, *map(str, arguments)]
    runpy.run_module(name, run_name="__main__")


class Forked:
    """`function(*arguments)` in a process of its own.

    With `preload=ENGINES`, transformers and DeepSpeed are there already, and have read the environment.
    """

    def __init__(self, function, *arguments, env=None, cwd=None, preload=TORCH):
        handle, self._output = tempfile.mkstemp()
        os.close(handle)
        env = os.environ | {"PYTHONPATH": ROOT} | (env or {})
        env = {name: str(value) for name, value in env.items()}
        self.process = fork(_main, (function, arguments, env, cwd or Path.cwd(), self._output), preload, env)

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


def finish_all(processes, timeout=120):
    """Returns each one's exit status, and all that they printed."""
    try:
        statuses, outputs = zip(*(forked.finish(timeout) for forked in processes), strict=True)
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


def on_ranks(size, function, *arguments, env=None, cwd=None, preload=TORCH, timeout=120):
    # Hosted here, as by torchrun: a port that is only known to be free may be taken before rank 0 wants it.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True} | (env or {})
    ranks = [
        Forked(function, *arguments, env=own | shared, cwd=cwd, preload=preload)
        for own in rank_variables(size)
    ]
    return finish_all(ranks, timeout)


def module_on_ranks(size, name, *arguments, env=None):
    """Runs a module to a good end on each rank, and returns what they printed."""
    hub_settings = any(variable.startswith("HF_") for variable in env or {})  # which an import reads
    preload = TORCH if hub_settings else ENGINES
    statuses, output = on_ranks(size, run_module, name, *arguments, env=env, preload=preload, timeout=480)
    assert statuses == [0] * size, output
    return output


def _main(function, arguments, env, cwd, output):
    handle = os.open(output, os.O_WRONLY | os.O_APPEND)
    begin_afresh(env, cwd, {1: handle, 2: handle})
    function(*arguments)
