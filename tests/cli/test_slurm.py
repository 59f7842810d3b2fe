import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from shardtrain.cli.ranks import cluster_to_start
from shardtrain.cli.slurm import time_limit_seconds
from shardtrain.config import ranks
from shardtrain.config.ranks import Cluster, Ranks, detect_ranks
from shardtrain.config.slurm import first_host
from shardtrain.errors import UserError
from tests.cli.slurm_stand_in import task_variables
from tests.support.forked import Forked, command_line, finish_all, free_port
from tests.support.oracle import assert_matches, plain_loop
from tests.support.ranks import BACKENDS, Run, recipe, write_recipe

AWKWARD = """it's "$(touch oops)" `touch oops` \\ {x} é;"""


def executable(path, command):
    path.write_text(f"#!/bin/sh\n{command}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def cluster(tmp_path):
    folder = tmp_path / "cluster"
    folder.mkdir()
    stand_in = shlex.join([sys.executable, str(Path(__file__).with_name("slurm_stand_in.py"))])
    for name in ("srun", "scontrol"):
        executable(folder / name, f'exec {stand_in} {name} "$@"')
    return folder


@contextlib.contextmanager
def submitted(script, cluster):
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node[0-1]", "SLURM_JOB_NUM_NODES": "2"}
    environment = os.environ | job | {"CLUSTER": str(cluster), "PATH": f"{cluster}:{os.environ['PATH']}"}
    (cluster / "job.sbatch").write_text(script)
    with subprocess.Popen(
        ["bash", "job.sbatch"], cwd=cluster, env=environment, start_new_session=True
    ) as batch:
        try:
            yield batch
        finally:
            if batch.poll() is None:
                os.killpg(batch.pid, signal.SIGTERM)


def directives(script):
    words = [shlex.split(line)[1:] for line in script.splitlines() if line.startswith("#SBATCH")]
    return {name: value for (word,) in words for name, _, value in [word.partition("=")]}


def test_the_script_asks_for_a_launcher_a_node_and_a_signal_before_the_limit(cli):
    options = "--nodes 3 --gpus-per-node 4 --time 1-00 --save-seconds 600 --sbatch mem=200G"
    asked = directives(cli("slurm", "small.yaml", *options.split()).out)
    expected = {"--nodes": "3", "--ntasks-per-node": "1", "--gpus-per-node": "4", "--signal": "USR1@600"}
    assert asked.items() >= (expected | {"--requeue": "", "--mem": "200G", "--time": "1-00"}).items()


def test_a_job_that_only_prepares_asks_for_no_gpu_and_runs_on_each_node(cli):
    script = cli("slurm", "small.yaml", "--prepare", "--nodes", "5").out
    assert "--gpus-per-node" not in directives(script) and directives(script)["--nodes"] == "5"
    assert " shardtrain prepare " in script and "--ntasks=5" in script and "--nproc" not in script


@pytest.mark.parametrize(
    ("text", "seconds"), [("30", 1800), ("2:05", 125), ("1:00:01", 3601), ("1-2", 93600), ("0-1:1", 3660)]
)
def test_time_limits_are_read_as_slurm_reads_them(text, seconds):
    assert time_limit_seconds(text) == seconds


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["batch.train_batch_size=16", "--nodes", "3"], "24 ranks"),
        (["--partition", "gpu\necho oops"], "line break"),
        (["--time", "2h"], "HH:MM:SS"),
        (["--time", "5", "--save-seconds", "300"], "no time to train"),
        (["--sbatch", "nodes=2"], "cannot set nodes"),
    ],
)
def test_a_job_that_cannot_work_gets_no_script(cli, arguments, words):
    status, out, err = cli("slurm", "small.yaml", *arguments)
    assert (status, out) == (2, "") and words in err


@pytest.mark.parametrize(("status", "requeued"), [(0, False), (2, False), (75, True)])
def test_users_text_arrives_intact_and_only_a_stop_requeues(cli, cluster, monkeypatch, status, requeued):
    folder = Path(AWKWARD).absolute()
    folder.mkdir()
    Path("small.yaml").rename(folder / "small.yaml")
    monkeypatch.chdir(folder)
    recorder = executable(cluster / "python", f'printf "%s\\n" "$@" > "node$SLURM_NODEID"; exit {status}')
    monkeypatch.setattr(sys, "executable", str(recorder))
    script = cli("slurm", "small.yaml", f"output_dir={AWKWARD}", "--nodes", "2", "--job-name", AWKWARD).out
    with submitted(script, cluster) as batch:
        assert batch.wait(timeout=60) == status

    assert directives(script)["--job-name"] == AWKWARD
    launched = ["-m", "shardtrain", "run", str(folder / "small.yaml"), f"output_dir={AWKWARD}"]
    for node in (0, 1):
        assert Path(f"node{node}").read_text().splitlines() == [*launched, "--nproc", "8"]
    assert not list(cluster.parent.rglob("oops"))
    assert (cluster / "scontrol.log").exists() == requeued


@pytest.mark.slow
def test_two_nodes_save_at_the_signal_requeue_and_finish(cli, cluster):
    cli("init", "custom")
    layout = f"--nodes 2 --gpus-per-node 0 --port {free_port()}".split()
    metrics = Path("runs/custom/metrics.jsonl")

    def script(steps):
        return cli("slurm", "recipe.yaml", f"train.steps={steps}", "schedule.name=constant", *layout).out

    def steps_logged():
        return [line["step"] for line in map(json.loads, metrics.read_text().splitlines()) if "loss" in line]

    with submitted(script(10**6), cluster) as batch:
        deadline = time.monotonic() + 180
        while not (metrics.exists() and metrics.stat().st_size):
            assert batch.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        os.kill(int((cluster / "srun.pid").read_text()), signal.SIGUSR1)
        assert batch.wait(timeout=120) == 75
    assert (cluster / "scontrol.log").read_text() == "requeue 7"
    stopped_at, first_turn = steps_logged()[-1], metrics.read_text()
    assert Path(f"runs/custom/checkpoints/step-{stopped_at:08}").is_dir()

    # The next turn has a task for each rank, which spares the test two launchers.
    arguments = ["run", "recipe.yaml", f"train.steps={stopped_at + 3}", "schedule.name=constant"]
    statuses, output = srun([1, 1], *arguments)
    assert statuses == [0, 0], output
    assert metrics.read_text().startswith(first_turn)
    assert steps_logged() == list(range(1, stopped_at + 4))


def srun(tasks_per_node, *arguments):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return finish_all(
        [Forked(command_line, *arguments, env=task | address) for task in task_variables(tasks_per_node)]
    )


@pytest.mark.slow
def test_sruns_tasks_train_the_same_model(tmp_path):
    content = recipe(batch={"micro_batch_size": 2}, backend=BACKENDS["fsdp"])
    statuses, output = srun([2, 1], "run", write_recipe(tmp_path, content))
    assert statuses == [0, 0, 0], output
    assert output.count("3 ranks on 2 nodes, from srun") == 1
    assert_matches(Run(tmp_path / "run"), plain_loop(content))


@pytest.fixture
def task(cluster, monkeypatch):
    """Gives this process a task's variables, on a node with four GPUs."""

    def become(variables):
        executable(cluster / "scontrol", 'test "$3" = node08 && echo "   NodeAddr=127.0.0.1 Port=6818"')
        monkeypatch.setenv("PATH", str(cluster))
        monkeypatch.setattr(os, "environ", variables | {"PATH": str(cluster)})
        monkeypatch.setattr(ranks, "_installed_gpus", lambda: 4)

    return become


def test_a_nodes_only_task_starts_a_rank_for_each_gpu(task):
    task(task_variables([1, 1, 1])[2])
    assert cluster_to_start(None) == Cluster(4, nodes=3, node_rank=2, host="127.0.0.1", port=20007)


def test_one_of_several_tasks_is_a_rank_next_to_those_of_its_node(task):
    task(task_variables([4, 4])[1])  # the first of the second node
    assert cluster_to_start(None) is None
    assert (os.environ["RANK"], os.environ["LOCAL_RANK"]) == ("4", "0")
    assert detect_ranks() == Ranks(8, "srun", 4)


def test_several_tasks_on_a_node_start_no_ranks_unless_each_is_a_run(task):
    task(task_variables([4])[0])
    with pytest.raises(UserError, match="--ntasks-per-node=1"):
        cluster_to_start(4)
    assert cluster_to_start(4, nnodes=1) == Cluster(4)


ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}


@pytest.mark.parametrize(
    "variables",
    [
        ALLOCATION,
        ALLOCATION | {"SLURM_STEP_ID": "4294967290", "SLURM_STEP_NUM_TASKS": "1"},
        task_variables([8])[0] | {"SLURM_PTY_PORT": "37673", "SLURM_TASK_PID": "1"},
    ],
    ids=["a batch script", "salloc", "srun --pty bash"],
)
def test_a_shell_in_an_allocation_is_no_rank(task, variables):
    task(variables)
    assert cluster_to_start(None) == Cluster(4) and "RANK" not in os.environ


def test_a_launchers_variables_win(task):
    task(task_variables([1, 1])[1] | {"RANK": "5", "WORLD_SIZE": "8", "TORCHELASTIC_RUN_ID": "x"})
    assert cluster_to_start(None) is None
    assert (os.environ["RANK"], detect_ranks()) == ("5", Ranks(8, "torchrun"))


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a1,b[2-3]", "a1"), ("gpu-[08,11-12],big", "gpu-08"), ("r[1-2]n[03-04].ib", "r1n03.ib")],
)
def test_the_first_host_of_a_node_list(nodes, first):
    assert first_host(nodes) == first
