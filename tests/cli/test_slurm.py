import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from shardtrain.cli.slurm import time_limit_seconds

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
        layout = f"--nproc 8 --nnodes 2 --rendezvous 127.0.0.1:20007 --node-rank {node}".split()
        assert Path(f"node{node}").read_text().splitlines() == launched + layout
    assert not list(cluster.parent.rglob("oops"))
    assert (cluster / "scontrol.log").exists() == requeued


@pytest.mark.slow
def test_two_nodes_save_at_the_signal_requeue_and_finish(cli, cluster):
    cli("init", "custom")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        layout = f"--nodes 2 --gpus-per-node 0 --port {unused.getsockname()[1]}".split()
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

    with submitted(script(stopped_at + 3), cluster) as batch:
        assert batch.wait(timeout=180) == 0
    assert metrics.read_text().startswith(first_turn)
    assert steps_logged() == list(range(1, stopped_at + 4))
