"""Nodes that come and go."""

import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from shardtrain.checkpoint.folder import CheckpointFolder
from shardtrain.checkpoint.reader import Checkpoint
from shardtrain.cli.ranks import parse_nodes
from shardtrain.errors import UserError
from tests.support.forked import free_port
from tests.support.oracle import assert_matches, plain_loop
from tests.support.ranks import Run, finish, recipe, shardtrain, start, train_all, write_recipe

# Three nodes take one micro-batch each, and two cannot split the batch evenly.
PLAIN = recipe(
    batch={"micro_batch_size": 4},
    optimizer={"name": "sgd", "lr": 0.02, "momentum": 0.5},
    train={"steps": 60, "checkpoint_every": 2, "keep_checkpoints": 2},
)
PACED = recipe(PLAIN, model={"loss": "tests.support.mishaps:paced_loss"}, backend={"name": "fsdp"})


def kill(node):
    with suppress(psutil.NoSuchProcess):
        for process in [launcher := psutil.Process(node.pid), *launcher.children(recursive=True)]:
            process.kill()
    node.wait()


@contextmanager
def job(command, folder, env=None):
    """Yields a function that starts one more node."""
    nodes = []

    def start_node():
        nodes.append(start(*command, env={"HURRY": str(folder / "hurry")} | (env or {})))
        return nodes[-1]

    try:
        yield start_node
    finally:
        for node in nodes:
            if node.poll() is None:
                kill(node)


def wait_for_checkpoint_of(ranks, folder, first):
    deadline = time.monotonic() + 240
    while first.poll() is None and time.monotonic() < deadline:
        with suppress(Exception):  # there is none yet, or it was just pruned
            *_, newest = CheckpointFolder(folder / "run").published().values()
            if Checkpoint(newest).manifest.world_size == ranks:
                return
        time.sleep(0.2)
    kill(first)
    raise AssertionError(f"no checkpoint of {ranks} ranks:\n{first.communicate()[0]}")


def wait_for_port(port):
    while not any(c.laddr.port == port and c.status == "LISTEN" for c in psutil.net_connections("tcp")):
        time.sleep(0.1)


@pytest.mark.slow
def test_a_job_loses_a_node_and_gets_it_back(tmp_path):
    port, path = free_port(), write_recipe(tmp_path, PACED)
    command = [sys.executable, "-m", "shardtrain", "run", path, "--nnodes=2:3", "--resume=never"]
    with job([*command, f"--rendezvous=127.0.0.1:{port}"], tmp_path) as start_node:
        first = start_node()
        wait_for_port(port)  # so that it serves the store
        second, third = start_node(), start_node()
        wait_for_checkpoint_of(3, tmp_path, first)
        status, refusal = finish(start(*command, f"--rendezvous=127.0.0.1:{port}", "--nproc=2"))
        assert status == 2 and "each node of this job starts 1, not 2" in refusal
        kill(third)
        wait_for_checkpoint_of(2, tmp_path, first)
        third = start_node()
        wait_for_checkpoint_of(3, tmp_path, first)
        (tmp_path / "hurry").touch()
        statuses, outputs = zip(*map(finish, (first, second, third)), strict=True)
    output = "".join(outputs)
    assert statuses == (0, 0, 0), output
    run = Run(tmp_path / "run")
    assert run.column("step") == list(range(1, 61))
    assert not list(run.folder.glob("earlier-*"))
    assert_matches(run, plain_loop(PLAIN))
    stopped_at = output.partition("Stopped after step ")[2].split()[0]  # the node that joined cost no step
    assert f"Resuming after step {stopped_at}," in output


@pytest.mark.slow
def test_torchrun_takes_in_a_node(tmp_path):
    port, path = free_port(), write_recipe(tmp_path, recipe(PACED, batch={"uneven": True}))
    command = [Path(sys.executable).with_name("torchrun"), "--nnodes=1:2", "--rdzv-backend=c10d"]
    command += [
        f"--rdzv-endpoint=127.0.0.1:{port}",
        "--rdzv-conf=last_call_timeout=1",
        "--local-addr=127.0.0.1",
    ]
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with job([*command, "--max-restarts=2", "-m", "shardtrain", "run", path], tmp_path, env) as start_node:
        first = start_node()
        wait_for_checkpoint_of(1, tmp_path, first)
        second = start_node()
        wait_for_checkpoint_of(2, tmp_path, first)
        (tmp_path / "hurry").touch()
        statuses, outputs = zip(*map(finish, (first, second)), strict=True)
    assert statuses == (0, 0), "".join(outputs)
    assert_matches(Run(tmp_path / "run"), plain_loop(PLAIN))


@pytest.mark.slow
def test_a_failure_that_no_lost_node_explains_ends_the_job(tmp_path):
    path = write_recipe(tmp_path, recipe(PLAIN, model={"loss": "tests.support.mishaps:failing_loss"}))
    flags = "--nnodes=1:2", f"--rendezvous=127.0.0.1:{free_port()}"
    status, output = shardtrain("run", path, *flags)
    assert status == 1
    assert output.count("Rank 0 failed") == 1, output


@pytest.mark.slow
def test_checkpoints_are_due_by_the_first_ranks_clock(tmp_path):
    def every(seconds):
        train = {
            "steps": 5,
            "checkpoint_every": None,
            "keep_checkpoints": None,
            "checkpoint_every_s": seconds,
        }
        return recipe(PLAIN, batch={"micro_batch_size": 3}, train=train, backend={"name": "fsdp"})

    runs = train_all(tmp_path, 2, {"always": every(1e-9), "never": every(1e9)})
    steps = {name: list(CheckpointFolder(run.folder).published()) for name, run in runs.items()}
    assert steps == {"always": [1, 2, 3, 4, 5], "never": [5]}
    assert_matches(runs["always"], plain_loop(every(1)))


def test_every_count_of_nodes_is_checked_first(tmp_path):
    path = write_recipe(tmp_path, recipe(PLAIN, backend={"name": "fsdp", "replicas": 3}))
    status, output = shardtrain("run", path, "--nnodes=2:3", "--rendezvous=127.0.0.1:1")
    assert status == 2
    assert "cannot run on 2 nodes" in output and "backend.replicas" in output


def test_a_range_of_nodes():
    assert [parse_nodes(text) for text in ("2", "2:4", "3:3")] == [(None, 2), (2, 4), (None, 3)]
    for text in ("0", "4:2", "two", "1:2:3", ":2"):
        with pytest.raises(UserError, match="MIN:MAX"):
            parse_nodes(text)
