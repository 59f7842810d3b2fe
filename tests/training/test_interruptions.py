"""Signals and hangs at the moments when no step is under way."""

import signal
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from shardtrain.distributed.launcher_watch import is_alive
from tests.distributed.test_elastic import PACED, job, kill, wait_for_checkpoint_of
from tests.sizing.test_out_of_memory import RECIPE
from tests.support.forked import command_line, free_port, on_ranks
from tests.support.ranks import finish, recipe, start, write_recipe
from tests.training.test_lost_work import BASE

pytestmark = pytest.mark.slow

BLOCKS = """
import os, signal, threading

class Upload:
    def __init__(self, signalled):
        self.signalled = signalled
    def on_end(self, run):
        if run.rank == 1:
            if self.signalled:
                threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start()
            threading.Event().wait()
"""


def wait_until(condition, seconds=150):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def starting_again(folder):
    """Yields a launcher and its ranks, just as these have new process images."""
    launcher = start(sys.executable, "-m", "shardtrain", "run", write_recipe(folder, RECIPE), "--nproc=2")
    ranks = []

    def have_new_images():
        assert launcher.poll() is None, launcher.communicate()[0]
        ranks[:] = psutil.Process(launcher.pid).children()
        with suppress(psutil.NoSuchProcess):
            return len(ranks) == 2 and all("SHARDTRAIN_RECOVERIES" in rank.environ() for rank in ranks)

    try:
        wait_until(have_new_images)
        yield launcher, ranks
    finally:
        for process in (launcher, *ranks):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def test_sigterm_while_the_ranks_start_again_saves_and_stops(tmp_path):
    with starting_again(tmp_path) as (launcher, _):
        launcher.send_signal(signal.SIGTERM)
        status, output = finish(launcher)
    assert status == 75 and "Stopped after step 9" in output, output


def test_ranks_that_are_starting_again_end_with_their_launcher(tmp_path):
    with starting_again(tmp_path) as (launcher, ranks):
        launcher.kill()
        wait_until(lambda: not any(is_alive(rank.pid) for rank in ranks), seconds=60)
        assert "The launcher is gone" in finish(launcher)[1]


@pytest.mark.parametrize(("signalled", "status"), [(False, 1), (True, 75)])
def test_a_callback_that_blocks_at_the_end_is_named(tmp_path, signalled, status):
    (code := tmp_path / "blocks.py").write_text(BLOCKS)
    callbacks = [{"factory": f"{code}:Upload", "args": {"signalled": signalled}}]
    backend = {"timeout_s": 100 if signalled else 6}
    content = recipe(BASE, batch={"micro_batch_size": 4}, backend=backend, callbacks=callbacks)
    statuses, output = on_ranks(2, command_line, "run", write_recipe(tmp_path, content), timeout=60)
    assert statuses == [status] * 2 and "callbacks.0 (Upload.on_end)" in output, output
    assert (tmp_path / "run" / "final").exists()


def test_losing_the_first_elastic_node_is_said_in_a_few_lines(tmp_path):
    path, port = write_recipe(tmp_path, PACED), free_port()
    command = [
        sys.executable,
        "-m",
        "shardtrain",
        "run",
        path,
        "--nnodes=2:3",
        f"--rendezvous=127.0.0.1:{port}",
    ]
    with job(command, tmp_path) as start_node:
        first = start_node()
        wait_until(
            lambda: any(each.status == "LISTEN" for each in psutil.Process(first.pid).net_connections())
        )
        second = start_node()
        wait_for_checkpoint_of(2, tmp_path, first)
        kill(first)
        status, output = finish(second)
    assert status == 1 and "that node is lost" in output
    assert "frame #" not in output and len(output.splitlines()) < 25, output
