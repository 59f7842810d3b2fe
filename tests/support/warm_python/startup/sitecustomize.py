"""Python runs this at start-up. It has a fork do the work, and stands in for it until that ends."""

import json
import os
import signal
import socket
import sys

PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


def hand_over(arguments):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.environ["WARM_PYTHON"])
    socket.send_fds(connection, [b"."], [0, 1, 2, os.open("/proc/self/ns/net", os.O_RDONLY)])
    connection.sendall(json.dumps([arguments, dict(os.environ), os.getcwd()]).encode() + b"\n")  # noqa: PTH109
    replies = connection.makefile()
    pid = int(replies.readline())
    for number in PASSED_ON:
        signal.signal(number, lambda number, _: os.kill(pid, number))
    status = int(replies.readline())
    os._exit(status if status >= 0 else 128 - status)


_arguments = sys.orig_argv[2:] if sys.orig_argv[1:2] == ["-u"] else sys.orig_argv[1:]
_is_a_program = _arguments and (_arguments[0] == "-m" or not _arguments[0].startswith("-"))
if _is_a_program and ("RANK" in os.environ or not os.environ["WARM_PYTHON_ONLY_RANKS"]):
    hand_over(_arguments)
