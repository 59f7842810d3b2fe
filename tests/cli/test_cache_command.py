"""`shardtrain cache` removes only its own files, and none that a process is using."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.ranks import ROOT

# A job, as far as the cache can tell. It ends with its input.
JOB = """
import sys, numpy as np
from shardtrain.config.schema.data import DataConfig
from shardtrain.data.preparing.cache import cached

def build(writer):
    writer.append("tokens", np.zeros(1000, np.uint8))
    if name == "endless":
        print(flush=True), sys.stdin.read()
    return {}

for name in sys.argv[1:]:
    cached(DataConfig(), "text", [[[name, 0]]], build)
print(flush=True), sys.stdin.read()
"""


@contextmanager
def job_using(*names):
    environment, pipe = os.environ | {"PYTHONPATH": str(ROOT)}, subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", JOB, *names], stdin=pipe, stdout=pipe, env=environment
    ) as job:
        assert job.stdout.readline() == b"\n"
        yield
        job.kill()


@pytest.fixture
def entries(cli, tmp_path):
    """By name: three, last used 30, 20 and 10 days ago."""
    with job_using("a.txt", "b.txt", "c.txt"):
        manifests = list(tmp_path.glob("cache/shardtrain/v1/*/manifest.json"))
    found = {name: m.parent for name in "abc" for m in manifests if f"{name}.txt" in m.read_text()}
    for folder, days in zip(found.values(), (30, 20, 10), strict=True):
        os.utime(folder, (time.time() - days * 86400,) * 2)
    return found


def left(entries):
    return "".join(name for name, folder in entries.items() if folder.exists())


def test_pruning_goes_by_age_and_size(cli, entries):
    assert [line.split()[-1] for line in cli("cache", "list").out.splitlines()[:3]] == [
        "a.txt",
        "b.txt",
        "c.txt",
    ]
    assert cli("cache", "prune", "--dry-run").out.count("to remove") == 3
    for flags, expected in [(["--older-than", "25"], "bc"), (["--max-size", "2kB"], "c"), ([], "")]:
        assert cli("cache", "prune", *flags).status == 0
        assert left(entries) == expected


def test_what_a_job_reads_or_builds_stays_until_the_job_is_dead(cli, entries):
    root = entries["a"].parent
    with job_using("b.txt", "endless"):
        assert cli("cache").out.count("in use") == 2
        assert "2 folders in use" in cli("cache", "prune").out
        assert left(entries) == "b" and list(root.glob("*.unfinished-*/tokens.bin"))
    cli("cache", "prune")
    assert [path.name for path in root.iterdir()] == ["in-use"]


def test_other_files_stay(cli, entries, tmp_path):
    root, look_alike = entries["a"].parent, "text-" + "0" * 32
    elsewhere = entries["c"].rename(tmp_path / "elsewhere")
    entries["c"].symlink_to(elsewhere)
    theirs = [
        entries["a"] / "mine.bin",
        root / "notes.txt",
        root / look_alike / "x.bin",
        root.parent / "v2" / "x",
    ]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert cli("cache", "prune").status == 0
    assert all(map(Path.exists, [*theirs, elsewhere / "tokens.bin"]))
    assert list(entries["a"].iterdir()) == theirs[:1] and not entries["b"].exists()
