"""The program as `shardtrain.run` starts it. The first argument is the caller's process id."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress

import psutil

from shardtrain.cli import main

POLL_INTERVAL_S = 0.5


def _stop_after(caller: int) -> None:
    """A run whose script or kernel has died saves and ends."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(caller)
        while process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(POLL_INTERVAL_S)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_after, args=[int(sys.argv.pop(1))], daemon=True).start()
    main()
