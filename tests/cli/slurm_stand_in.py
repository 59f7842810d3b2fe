"""`srun` and `scontrol` for a cluster whose nodes are all this machine."""

import os
import signal
import subprocess
import sys
from itertools import dropwhile
from pathlib import Path

NODES = int(os.environ["SLURM_JOB_NUM_NODES"])


def scontrol(*arguments):
    if arguments[:2] == ("show", "hostnames"):
        print("127.0.0.1\n" * NODES, end="")
    else:
        Path(os.environ["CLUSTER"], "scontrol.log").write_text(" ".join(arguments))


def srun(*arguments):
    """Like the real one, it passes SIGUSR1 on to its tasks and returns their highest status."""
    command = list(dropwhile(lambda argument: argument.startswith("--"), arguments))
    tasks = [subprocess.Popen(command, env=os.environ | {"SLURM_NODEID": str(node)}) for node in range(NODES)]
    signal.signal(signal.SIGUSR1, lambda number, _: [task.send_signal(number) for task in tasks])
    Path(os.environ["CLUSTER"], "srun.pid").write_text(str(os.getpid()))
    return max([abs(task.wait()) for task in tasks])


if __name__ == "__main__":
    sys.exit({"scontrol": scontrol, "srun": srun}[sys.argv[1]](*sys.argv[2:]))
