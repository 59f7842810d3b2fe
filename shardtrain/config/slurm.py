"""What Slurm tells a task that `srun` started."""

import os
import re
import subprocess
from dataclasses import dataclass

from shardtrain.errors import UserError


@dataclass(frozen=True)
class SlurmTask:
    tasks_per_node: tuple[int, ...]
    node: int
    local_rank: int

    @property
    def rank(self) -> int:
        """A node's ranks are consecutive, as replicas need, however Slurm distributed its own numbers."""
        return sum(self.tasks_per_node[: self.node]) + self.local_rank

    def rendezvous(self) -> tuple[str, int]:
        """Where the first node listens. MASTER_ADDR and MASTER_PORT win."""
        host = os.environ.get("MASTER_ADDR") or _address(first_host(_variable("SLURM_STEP_NODELIST")))
        if os.environ.get("MASTER_PORT"):
            return host, _number("MASTER_PORT")
        # Jobs and steps that share a node get different ports, below the range that the kernel hands out.
        return host, 20000 + (_number("SLURM_JOB_ID") + 1009 * _number("SLURM_STEP_ID")) % 10000

    def export(self) -> None:
        """Describe this task as a rank, in the variables of any other launcher."""
        host, port = self.rendezvous()
        variables = {
            "RANK": self.rank,
            "WORLD_SIZE": sum(self.tasks_per_node),
            "LOCAL_RANK": self.local_rank,
            "LOCAL_WORLD_SIZE": self.tasks_per_node[self.node],
            "MASTER_ADDR": host,
            "MASTER_PORT": port,
            "SHARDTRAIN_SRUN": 1,
        }
        os.environ.update({name: str(value) for name, value in variables.items()})


def slurm_task() -> SlurmTask | None:
    """None unless this process is one of a step's several tasks.

    SLURM_PROCID and SLURM_NTASKS do not tell: a batch script and salloc's shell have them too.
    """
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") == "1":
        return None
    if "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_TASK_PID") != str(os.getpid()):
        return None  # typed into the shell of `srun --pty bash`, which no other task sees
    counts: list[int] = []
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", _variable("SLURM_STEP_TASKS_PER_NODE")):
        counts += [int(count)] * int(repeats or 1)  # as in 8(x3),4
    return SlurmTask(tuple(counts), _number("SLURM_NODEID"), _number("SLURM_LOCALID"))


def first_host(nodes: str) -> str:
    """Of a list such as `gpu[08-11,14],big1`. A container may have no `scontrol` to ask."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _address(node: str) -> str:
    """A node's name is usually its host's, but only its NodeAddr has to resolve."""
    try:
        shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return node
    return match[1] if (match := re.search(r"\bNodeAddr=(\S+)", shown.stdout)) else node


def _variable(name: str) -> str:
    if name not in os.environ:
        raise UserError(f"srun started this task, but {name} is not set. Pass all of Slurm's variables on.")
    return os.environ[name]


def _number(name: str) -> int:
    if not (text := _variable(name)).isdecimal():
        raise UserError(f"The environment's {name} must be a whole number, not {text!r}.")
    return int(text)
