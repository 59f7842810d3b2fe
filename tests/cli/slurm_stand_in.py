"""`srun` and `scontrol` for a cluster whose nodes are all this machine."""

import os
import signal
import subprocess
import sys
from itertools import dropwhile, groupby
from pathlib import Path


def task_variables(tasks_per_node, job=7):
    """What Slurm 22.05 gives each task of a step, under --distribution=cyclic."""
    nodes = range(len(tasks_per_node))
    places = sorted((local, node) for node in nodes for local in range(tasks_per_node[node]))
    runs = [(count, len(list(run))) for count, run in groupby(tasks_per_node)]
    step = {
        "SLURM_JOB_ID": job,
        "SLURM_STEP_ID": 0,
        "SLURM_NTASKS": len(places),
        "SLURM_STEP_NUM_TASKS": len(places),
        "SLURM_STEP_NODELIST": f"node[08-{7 + len(nodes):02}]",
        "SLURM_STEP_TASKS_PER_NODE": ",".join(f"{n}(x{times})" if times > 1 else str(n) for n, times in runs),
    }
    tasks = [
        step | {"SLURM_PROCID": number, "SLURM_NODEID": node, "SLURM_LOCALID": local}
        for number, (local, node) in enumerate(places)
    ]
    return [{name: str(value) for name, value in task.items()} for task in tasks]


def scontrol(*arguments):
    if arguments == ("show", "node", "node08"):
        print("NodeName=node08 Arch=x86_64\n   NodeAddr=127.0.0.1 NodeHostName=node08")
    else:
        Path(os.environ["CLUSTER"], "scontrol.log").write_text(" ".join(arguments))


def srun(*arguments):
    """Like the real one, it passes SIGUSR1 on to its tasks and returns their highest status."""
    command = list(dropwhile(lambda argument: argument.startswith("--"), arguments))
    step = task_variables([1] * int(os.environ["SLURM_JOB_NUM_NODES"]))
    tasks = [subprocess.Popen(command, env=os.environ | variables) for variables in step]
    signal.signal(signal.SIGUSR1, lambda number, _: [task.send_signal(number) for task in tasks])
    Path(os.environ["CLUSTER"], "srun.pid").write_text(str(os.getpid()))
    return max([abs(task.wait()) for task in tasks])


if __name__ == "__main__":
    sys.exit({"scontrol": scontrol, "srun": srun}[sys.argv[1]](*sys.argv[2:]))
