"""A rank ends when its launcher does, at whatever point of its start that was."""

import os
import threading
import time

import psutil

from shardtrain.config.ranks import local_rank
from shardtrain.terminal import report_failure

LAUNCHER_PID = "SHARDTRAIN_LAUNCHER_PID"  # an orphan could not tell from its parent
POLL_INTERVAL_S = 0.5


def follow_launcher() -> None:
    def follow(pid: int) -> None:
        while os.getppid() == pid or is_alive(pid):
            time.sleep(POLL_INTERVAL_S)
        try:
            if local_rank() == 0:
                report_failure("The launcher is gone.")
        finally:
            os._exit(1)

    launcher = int(os.environ.setdefault(LAUNCHER_PID, str(os.getppid())))  # other launchers do not say
    threading.Thread(target=follow, args=[launcher], name="launcher", daemon=True).start()


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
