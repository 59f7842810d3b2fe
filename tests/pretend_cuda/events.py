"""The log of host syncs, collectives and attention kernels: a file for each rank, in the order of issue."""

import json
import os
import sys
import threading
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from traceback import walk_stack

# Frames here only pass a call on, so they never explain an event.
PLUMBING = ("/torch/", "/deepspeed/comm/", "/deepspeed/accelerator/", "/tests/pretend_cuda/")


@dataclass(frozen=True)
class Event:
    # "sync", "nccl" (a collective on device tensors), "gloo" (on host tensors), "kernel" (variable-length
    # attention) or "attention" (any other)
    kind: str
    what: str  # the operator, why the host waited, or attention's kernel and shapes
    dtype: str  # of a collective's tensors, as ATen spells it: "Float", "BFloat16"
    bytes: int  # of a collective's largest argument
    where: str  # the line that caused it: "update/census.py:40"
    callers: list[str]  # innermost first: "training/loop.py:train"
    thread: str
    mark: str | None  # the last one that this rank set


def read_events(log, rank=0):
    events, latest_mark = [], None
    for entry in map(json.loads, _file(log, rank).read_text().splitlines()):
        if entry["kind"] == "mark":
            latest_mark = entry["what"]
        else:
            events.append(Event(**entry, mark=latest_mark))
    return events


def mark(name):
    """Called on a rank: labels its events from here on. It does nothing where no log is kept."""
    record("mark", name)


def record(kind, what, dtype="", size=0):
    if not (log := os.environ.get("PRETEND_CUDA_LOG")):
        return
    thread = threading.current_thread()
    frames = _telling_frames(sys._getframe())
    if isinstance(thread, threading._DummyThread):  # autograd's, which works for the main one's backward()
        thread = threading.main_thread()
        frames += _telling_frames(sys._current_frames().get(thread.ident))
    entry = {
        "kind": kind,
        "what": what,
        "dtype": dtype,
        "bytes": size,
        "where": next((f"{file}:{line}" for file, line, _ in frames), "torch"),
        "callers": [f"{file}:{function}" for file, _, function in frames],
        "thread": thread.name,
    }
    _opened(log).write(json.dumps(entry).encode() + b"\n")


def _telling_frames(innermost):
    return [
        ("/".join(frame.f_code.co_filename.split("/")[-2:]), line, frame.f_code.co_name)
        for frame, line in walk_stack(innermost)
        if not any(folder in frame.f_code.co_filename for folder in PLUMBING)
    ]


def _file(log, rank):
    return Path(log) / f"rank-{rank}.jsonl"


@cache
def _opened(log):
    Path(log).mkdir(parents=True, exist_ok=True)
    return _file(log, os.environ.get("RANK", 0)).open("ab", buffering=0)
