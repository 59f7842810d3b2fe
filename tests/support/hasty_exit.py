"""A rank whose gloo threads are slow to get the GIL, and which exits straight after its last collective."""

import os
import sys
from pathlib import Path

from shardtrain.distributed.session import rank_session

if __name__ == "__main__":
    with rank_session(timeout_s=60) as world:
        sys.setswitchinterval(2)
        for thread in Path("/proc/self/task").glob("*"):
            if "gloo_runloop" in (thread / "comm").read_text():
                os.setpriority(os.PRIO_PROCESS, int(thread.name), 19)
        world.everyone.barrier()
