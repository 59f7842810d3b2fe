"""The benchmarks run at toy size, so that they cannot rot."""

import json
import sys

import pytest

from scripts.benchmark import PARTS
from scripts.benchmarks.s3_server import why_unavailable
from tests.support.ranks import finish, start
from tests.support.warm_python import warm_python

pytestmark = pytest.mark.slow


# tests/cuda runs layout_memory, and judges its figures.
@pytest.mark.parametrize("part", [part for part in PARTS if part != "layout_memory"])
def test_every_benchmark_gives_figures_or_its_reason(tmp_path, part):
    with warm_python(only_ranks=part == "peak_memory") as warm:  # which looks for its launcher's children
        command = (sys.executable, "-m", "scripts.benchmark", part, "--toy", f"--out={tmp_path}")
        status, output = finish(start(*command, env=warm), 600)
    assert status == 0, output
    may_lack = {"slow_network": "it needs iproute2", "object_storage": why_unavailable()}.get(part)
    if not may_lack or f"skipped: {may_lack}" not in output:
        assert all(json.loads((tmp_path / f"{part}.json").read_text()).values())
    assert (tmp_path / "optimizers.png").exists() == (part == "lr_sweep")
