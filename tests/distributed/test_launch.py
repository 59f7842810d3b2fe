"""Every launcher, as a user types it, and every way in which a job can end early."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from shardtrain.distributed.rendezvous import name_ranks
from shardtrain.distributed.watchdog import RankProgress, name_the_stalled
from tests.support import mishaps
from tests.support.forked import Forked, command_line, finish_all, free_port, on_ranks, rank_variables
from tests.support.oracle import assert_matches, plain_loop
from tests.support.ranks import BACKENDS, ROOT, TASKS, Run, finish, recipe, start, write_recipe

slow = pytest.mark.slow
BIN = Path(sys.executable).parent
PLAIN = recipe(batch={"micro_batch_size": 3})
ENDLESS = recipe(PLAIN, model={"loss": f"{TASKS}:slow_loss"}, train={"steps": 100_000})
SABOTAGED = recipe(PLAIN, model={"loss": f"{TASKS}:sabotaged_loss"}, train={"checkpoint_every": 1})


def launcher(name, port):
    return {
        "nproc": [sys.executable, "-m", "shardtrain", "run", "--nproc=2"],
        "torchrun": [
            BIN / "torchrun",
            "--nproc-per-node=2",
            f"--master-port={port}",
            "-m",
            "shardtrain",
            "run",
        ],
        "deepspeed": [
            BIN / "deepspeed",
            "--num_gpus=2",
            f"--master_port={port}",
            "--module",
            "shardtrain",
            "run",
        ],
        "accelerate": [
            BIN / "accelerate",
            "launch",
            "--multi_gpu",
            "--num_processes=2",
            f"--main_process_port={port}",
            "-m",
            "shardtrain",
            "run",
        ],
    }[name]


def node_launcher(name, node, port, folder):
    (hosts := folder / "hosts").write_text("first slots=1\nsecond slots=1\n")
    return {
        "nproc": [
            sys.executable,
            "-m",
            "shardtrain",
            "run",
            "--nnodes=2",
            f"--node-rank={node}",
            f"--rendezvous=127.0.0.1:{port}",
        ],
        "torchrun": [
            BIN / "torchrun",
            "--nnodes=2",
            f"--node-rank={node}",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
            "-m",
            "shardtrain",
            "run",
        ],
        "deepspeed": [
            BIN / "deepspeed",
            f"--hostfile={hosts}",
            "--no_ssh",
            f"--node_rank={node}",
            "--master_addr=127.0.0.1",
            f"--master_port={port}",
            "--module",
            "shardtrain",
            "run",
        ],
    }[name]


def on_two_nodes(name, folder, env, arguments=((), ())):
    port, path = free_port(), folder / "run.yaml"
    nodes = [
        start(*node_launcher(name, node, port, folder), path, *arguments[node], env=env) for node in (0, 1)
    ]
    return [finish(node) for node in nodes]


def wait_for_steps(process, folder):
    """Returns the processes below `process` once it is training."""
    deadline, metrics = time.monotonic() + 120, folder / "run" / "metrics.jsonl"
    while (
        not (metrics.exists() and metrics.stat().st_size)
        and process.poll() is None
        and time.monotonic() < deadline
    ):
        time.sleep(0.1)
    return psutil.Process(process.pid).children(recursive=True)


def assert_all_gone(processes):
    _, alive = psutil.wait_procs(processes, timeout=20)
    alive = [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
    for process in alive:
        process.kill()
    assert not alive


@slow
@pytest.mark.parametrize(("name", "label"), [("deepspeed", "zero2"), ("accelerate", "ddp")])
def test_each_launcher_trains_the_same_model(tmp_path, warm, name, label):
    """--nproc and torchrun do so in the test of restarts."""
    status, output = finish(
        start(
            *launcher(name, free_port()),
            write_recipe(tmp_path, recipe(PLAIN, backend=BACKENDS[label])),
            env=warm,
        )
    )
    assert status == 0, output
    assert "2 ranks, from" in output and name in output
    assert_matches(Run(tmp_path / "run"), plain_loop(PLAIN))


@slow
@pytest.mark.parametrize("name", ["torchrun", "deepspeed"])
def test_two_nodes_train_the_same_model(tmp_path, warm, name):
    write_recipe(tmp_path, PLAIN)
    (status, output), (other_status, other_output) = on_two_nodes(name, tmp_path, warm)
    assert (status, other_status) == (0, 0), output + other_output
    assert "on 2 nodes" in output
    assert_matches(Run(tmp_path / "run"), plain_loop(PLAIN))


@slow
def test_nodes_with_different_recipes_are_told_so(tmp_path, warm):
    write_recipe(tmp_path, PLAIN)
    for status, output in on_two_nodes("nproc", tmp_path, warm, arguments=((), ["optimizer.lr=0.5"])):
        assert status == 2
        assert output.count("optimizer.lr: 0.01 -> 0.5") == 1


@slow
def test_nodes_that_share_no_file_system_are_told_so(tmp_path):
    write_recipe(tmp_path, PLAIN | {"output_dir": "relative"})
    (elsewhere := tmp_path / "elsewhere").mkdir()
    nodes = zip(rank_variables(2, per_node=1), (tmp_path, elsewhere), strict=True)
    for node in [Forked(command_line, "run", tmp_path / "run.yaml", env=env, cwd=cwd) for env, cwd in nodes]:
        status, output = node.finish()
        assert status == 2
        assert "is not seen by rank 1" in output


@slow
def test_a_rendezvous_says_for_whom_it_waits(tmp_path):
    path = write_recipe(tmp_path, recipe(PLAIN, backend={"timeout_s": 1}))
    status, output = Forked(command_line, "run", path, env=rank_variables(2)[0]).finish()
    assert status == 1
    assert "waiting for rank 1 of 2" in output


@slow
@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": {"factory": f"{TASKS}:raising"}}, "raised ValueError: no such thing"),
        ({"data": {"factory": None, "format": "text", "train": "absent.txt"}}, "absent.txt"),
        ({"data": {"drop_last": True, "args": {"size": 3}}}, "drop_last"),
        ({"optimizer": {"factory": "torch.optim:LBFGS", "needs": "model"}}, "LBFGS needs a closure"),
    ],
)
def test_bad_input_ends_every_rank_with_one_message(tmp_path, sections, message):
    statuses, output = on_ranks(2, command_line, "run", write_recipe(tmp_path, recipe(PLAIN, **sections)))
    assert statuses == [2, 2]
    assert sum(message in line for line in output.splitlines()) == 1, output
    assert "Traceback" not in output


@slow
@pytest.mark.parametrize(
    ("sabotage", "message"), [("stall", "Rank 1 is stalled"), ("raise", "Rank 1 failed")]
)
def test_a_failing_rank_is_named_and_ends_the_job(tmp_path, sabotage, message):
    path = write_recipe(tmp_path, recipe(SABOTAGED, backend={"timeout_s": 6}))
    statuses, output = on_ranks(2, command_line, "run", path, env={"SABOTAGE": sabotage})
    assert statuses == [1, 1]
    assert output.count(message) == 1, output


@slow
def test_the_launcher_names_a_killed_rank(tmp_path):
    path = write_recipe(tmp_path, SABOTAGED)
    status, output = Forked(command_line, "run", path, "--nproc=2", env={"SABOTAGE": "SIGKILL"}).finish()
    assert status == 1
    assert output.count("Rank 1 was killed by SIGKILL") == 1, output


@slow
def test_the_stuck_rank_is_named_when_the_others_wait_outside_a_collective():
    statuses, output = on_ranks(3, mishaps.stall_as_on_a_gpu)
    assert statuses == [1, 1, 1]
    assert output.count("Rank 1 is stalled") == 1 and "in stuck_here" in output, output
    assert "As far behind" not in output and "dump its flight recorder" in output


def test_no_rank_is_blamed_when_all_wait_for_a_gpu():
    waiting = RankProgress(
        {"0/cuda": 7}, ticks=4, idle_s=600, in_torch=False, host="a", line="step (loop.py:3)"
    )
    assert name_the_stalled({0: waiting, 1: waiting}).startswith("No rank is behind the others")


@slow
@pytest.mark.parametrize(("name", "label"), [("nproc", "fsdp"), ("torchrun", "ddp")])
def test_a_restart_goes_on_from_the_last_checkpoint(tmp_path, warm, name, label):
    command = launcher(name, free_port())
    command.insert(len(command) if name == "nproc" else 1, "--max-restarts=1")
    path = write_recipe(tmp_path, recipe(SABOTAGED, backend=BACKENDS[label]))
    status, output = finish(start(*command, path, "--resume=never", env=warm | {"SABOTAGE": "raise"}))
    assert status == 0, output
    assert "2 ranks, from" in output and name in output
    assert "Resuming after step 1" in output
    assert_matches(Run(tmp_path / "run"), plain_loop(PLAIN))


@slow
def test_a_signal_on_one_rank_makes_all_save_and_the_same_command_resumes(tmp_path):
    path = write_recipe(tmp_path, recipe(SABOTAGED, train={"checkpoint_every": None}))
    statuses, output = on_ranks(2, command_line, "run", path, env={"SABOTAGE": "SIGUSR1"})
    assert statuses == [75, 75]
    assert "Stopped after step 2" in output
    assert Forked(command_line, "run", path, env={"SABOTAGE": "SIGUSR1"}).finish()[0] == 0
    assert_matches(Run(tmp_path / "run"), plain_loop(PLAIN))


@slow
@pytest.mark.parametrize(
    ("name", "number"), [("nproc", signal.SIGINT), ("nproc", signal.SIGTERM), ("deepspeed", signal.SIGTERM)]
)
def test_a_signal_to_the_launcher_saves_the_last_step(tmp_path, name, number):
    process = start(*launcher(name, free_port()), write_recipe(tmp_path, ENDLESS))
    below = wait_for_steps(process, tmp_path)
    process.send_signal(number)
    status, output = finish(process)
    assert_all_gone(below)
    assert status == 75 if name == "nproc" else status != 0
    assert (tmp_path / f"run/checkpoints/step-{Run(tmp_path / 'run').column('step')[-1]:08d}").is_dir(), (
        output
    )


@slow
@pytest.mark.parametrize("flags", [[], ["--max-restarts=1"]], ids=["a rank", "a launcher"])
def test_a_signal_during_set_up_is_a_failure_and_no_stop_to_requeue(tmp_path, flags):
    path = write_recipe(tmp_path, recipe(PLAIN, model={"factory": "tests.support.mishaps:endless_set_up"}))
    (marks := tmp_path / "marks").mkdir()
    job = Forked(command_line, "run", path, *flags, env={"SETTING_UP": marks})
    while job.process.is_alive() and not any(marks.iterdir()):
        time.sleep(0.05)
    os.kill(job.process.pid, signal.SIGUSR1)
    statuses, output = finish_all([job])
    assert statuses == [1] and output.count("SIGUSR1 came during set-up") == 1, output
    assert "Restarting" not in output


@slow
def test_killing_the_launcher_leaves_no_orphans(tmp_path):
    process = start(*launcher("torchrun", free_port()), write_recipe(tmp_path, ENDLESS))
    below = wait_for_steps(process, tmp_path)
    process.kill()
    assert len(below) == 2
    assert_all_gone(below)
    finish(process)


@slow
def test_a_finished_rank_does_not_abort_at_its_exit():
    alone = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3")
    status, output = finish(start(BIN / "torchrun", *alone, "-m", "tests.support.hasty_exit"))
    assert status == 0, output


@slow
def test_killed_at_random_moments_a_run_ends_with_the_unbroken_weights():
    status, output = finish(
        start(sys.executable, ROOT / "scripts" / "kill_test.py", "--kills=3"), timeout=400
    )
    assert status == 0, output
    assert "after 3 kills" in output


def test_the_time_limit_saves_and_stops(train_here):
    run = train_here(recipe(ENDLESS, train={"time_limit_s": 0.001}))
    assert run.column("step") == [1]
    assert (run.folder / "checkpoints" / "step-00000001").is_dir()
    assert not (run.folder / "final").exists()


def test_ranks_are_named_in_runs():
    assert name_ranks([5, 0, 2, 1]) == "ranks 0-2, 5"
