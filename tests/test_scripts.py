"""The benchmarks run at toy size, so that they cannot rot."""

import json
import sys

import pytest

from scripts.benchmark import PARTS
from tests.support.ranks import finish, start

pytestmark = pytest.mark.slow


def test_every_benchmark_gives_figures_or_its_reason(tmp_path):
    status, output = finish(
        start(sys.executable, "-m", "scripts.benchmark", "--toy", f"--out={tmp_path}"), 600
    )
    assert status == 0, output
    for part in PARTS:
        if part != "slow_network" or "skipped: it needs iproute2" not in output:
            assert all(json.loads((tmp_path / f"{part}.json").read_text()).values())
    assert (tmp_path / "optimizers.png").exists()
