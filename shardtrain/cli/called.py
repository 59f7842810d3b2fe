"""The program as `shardtrain.run` starts it. The first argument is the caller's process id."""

import os
import signal
import sys
import threading
import time

from shardtrain.cli import main
from shardtrain.distributed.launcher_watch import POLL_INTERVAL_S, is_alive


def _stop_after(caller: int) -> None:
    """A run whose script or kernel has died saves and ends."""
    while is_alive(caller):
        time.sleep(POLL_INTERVAL_S)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_after, args=[int(sys.argv.pop(1))], daemon=True).start()
    main()
