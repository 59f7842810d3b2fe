"""Run a command, and every Python process below it, on the pretend CUDA device."""

import argparse
import os

from tests.pretend_cuda import Unavailable, pretend_environment


def main():
    parser = argparse.ArgumentParser("python -m tests.pretend_cuda", description=__doc__)
    parser.add_argument("--gpus", type=int, default=2, choices=range(1, 9), help="how many are visible (2)")
    parser.add_argument("--memory-mb", type=float, default=80_000, help="of each (80,000)")
    parser.add_argument("--log", metavar="FOLDER", help="for each rank's host syncs and collectives")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    try:
        added = pretend_environment(gpus=options.gpus, memory_mb=options.memory_mb, log=options.log)
        os.execvpe(options.program, [options.program, *options.arguments], os.environ | added)
    except (Unavailable, FileNotFoundError) as reason:
        parser.error(f"cannot run {options.program}: {reason}")


if __name__ == "__main__":
    main()
